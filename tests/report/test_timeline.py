from pathlib import Path

import pytest

from autoscaler.core.policy.exits import Cause
from autoscaler.replay.run import replay
from autoscaler.replay.setups import make_setups
from autoscaler.replay.trace.trace import read_trace
from autoscaler.report.timeline import Ending, rebuild
from tests.report.runs import Run


def history(run):
    (profile,) = rebuild(run.events).profiles
    return profile


def spans(profile):
    return [(each.worker, each.start, each.end, each.ending) for each in profile.attempts]


def test_a_replacement_shows_as_a_dip_and_a_second_attempt():
    run = Run(2).at(1).start(0).start(1).at(5).end(1, "preempted").at(7).start(1).at(9).scale(1)
    profile = history(run.add("stopping", 1).at(10).end(1, "stopped"))
    assert profile.set_points == [(0, 0), (0, 2), (9, 1)]
    assert profile.ready == [(0, 0), (1, 2), (5, 1), (7, 2), (9, 1)]
    assert spans(profile) == [
        ("etl-0", 1, 10, Ending.RUNNING),
        ("etl-1", 1, 5, Ending.INTERRUPTED),
        ("etl-1", 7, 10, Ending.STOPPED),
    ]


def test_a_worker_counts_only_while_it_is_healthy():
    run = Run(1).at(1).start(0, ready=False).at(3).add("ready", 0).at(4).add("unhealthy", 0).at(6).add("ready", 0)
    assert history(run).ready == [(0, 0), (3, 1), (4, 0), (6, 1)]


def test_a_done_worker_counts_until_it_is_run_again_or_scaled_away():
    run = Run(1).at(1).start(0).at(2).end(0, "completed").at(3).add("rerun").at(4).start(0)
    assert history(run.at(5).end(0, "completed").at(6).scale(0)).ready == [(0, 0), (1, 1), (3, 0), (4, 1), (6, 0)]


def test_a_rollouts_two_containers_are_one_ready_worker():
    run = Run(1).at(1).start(0).at(2).start(0).at(3).end(0, "stopped", attempt=1)
    assert history(run).ready == [(0, 0), (1, 1)]


@pytest.mark.parametrize("cause", Cause)
def test_every_cause_has_a_colour(cause):
    assert history(Run(1).attempt(0, 512, cause)).attempts[0].ending not in (Ending.UNKNOWN, Ending.RUNNING)


def test_a_clock_that_is_set_back_makes_no_attempt_end_before_it_starts():
    assert spans(history(Run(1).at(9).start(0).at(4).end(0, "crashed"))) == [("etl-0", 9, 9, Ending.CRASHED)]


def test_attempts_after_the_clock_is_set_back_keep_their_lengths():
    run = Run(2).at(3600).start(0).at(10).add("notice").at(12).start(1).at(17).end(0, "crashed")
    timeline = rebuild(run.events, now=20)

    assert spans(timeline.profiles[0]) == [("etl-0", 3600, 3607, Ending.CRASHED), ("etl-1", 3602, 3610, Ending.RUNNING)]
    assert [each.time for each in timeline.problems] == [3600, 3607]


def test_an_attempt_older_than_the_events_starts_at_their_edge():
    run = Run(2).at(1).start(0).at(5).start(1).at(8).end(0, "crashed", 100)
    timeline = rebuild(run.events[3:])
    assert (timeline.missing_before, timeline.missing_within) == (3, 0)
    assert ("etl-0", 5, 8, Ending.CRASHED) in spans(timeline.profiles[0])
    assert timeline.profiles[0].ready == [(5, 2), (8, 1)]


def test_the_timeline_of_a_replay_agrees_with_its_result():
    trace, events = read_trace(Path(__file__).parents[2] / "examples/trace.csv", ""), []
    (setup,) = make_setups(trace, [], [], 30, None)
    result = replay(trace, setup, on_event=events.append)
    profiles = rebuild(events).profiles
    attempts = [attempt for profile in profiles for attempt in profile.attempts]
    assert len(attempts) == result.workers_started
    assert sum(each.ending is Ending.OUT_OF_MEMORY for each in attempts) == result.ooms > 0
    assert [profile.ready[-1][1] for profile in profiles] == [0, 0]
