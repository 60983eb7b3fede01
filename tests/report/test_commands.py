import html
import json
import re
from pathlib import Path

import pytest

from autoscaler.controller.event_log import KEPT_EVENTS
from autoscaler.report.recorder import Recorder
from tests.report.runs import Run
from tests.support.cli import autoscaler
from tests.support.service import Service
from tests.support.waiting import wait_until

TRACE = Path(__file__).parents[2] / "examples/trace.csv"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch, processes):
    monkeypatch.chdir(tmp_path)


def text_of(result, exit_code=0):
    assert result.returncode == exit_code, result.stderr
    page = Path("report.html")
    body = page.read_text(encoding="utf-8").partition("<body>")[2]
    page.unlink()
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def test_a_run_that_fails_is_drawn_and_its_json_stays_clean():
    flags = ["-n", 2, "--max-failures", 2, "--json", "--report", "report.html"]
    result = autoscaler("run", *flags, "--", "sh", "-c", "exit $AUTOSCALER_WORKER_INDEX")
    text = text_of(result, exit_code=1)
    assert json.loads(result.stdout)["outcome"] == "failed"
    assert "2 workers 3 attempts 2 setbacks 1 failed for good" in text
    assert "completed (1) crashed (2)" in text


def test_a_service_is_drawn_alike_while_it_runs_from_its_saved_events_and_from_its_folder(tmp_path):
    with Service(tmp_path) as service:
        service.client.scale("etl", 2)
        service.client.wait_ready()
        service.client.preempt("etl-1")
        wait_until(lambda: service.client.explain("etl-1").worker.attempt == 2)
        service.client.wait_ready()
        Path("events.jsonl").write_text(service.cli("events", "--json").stdout)
        for command in (["--state-dir", service.state_dir], ["--address", service.addresses[0]], ["events.jsonl"]):
            text = text_of(autoscaler("report", *command))
            assert "still running (2) preempted or lost (1)" in text
            assert "partial" not in text
    assert "stopped (2) preempted or lost (1)" in text_of(service.cli("report"))


def test_a_service_that_has_forgotten_events_says_so_and_still_shows_its_old_workers(tmp_path):
    pool = '[profiles.etl]\ncommand = "sleep 600"\nworkers = 1\nmemory = "64MiB"\n[profiles.flap]\ncommand = "true"\n'
    with Service(tmp_path, pool) as service:
        service.client.wait_ready()
        for first in range(1, 3 * KEPT_EVENTS, KEPT_EVENTS):
            service.client.apply(*(f"{time}.flap={time % 2}" for time in range(first, first + 7000)))
        text = text_of(service.cli("report"))
        assert "This page is partial" in text
        assert "still running (1)" in text
        assert "left out" not in text
    assert "Workers that no later event names are left out" in text_of(service.cli("report"))


def test_a_replay_is_drawn_with_the_figures_that_it_prints():
    result = autoscaler("simulate", TRACE, "--set", "max_workers=8", "--json", "--report", "report.html")
    (run,), text = json.loads(result.stdout)["runs"], text_of(result)
    assert "simulated, max_workers=8" in text
    assert f"{run['workers_started']} attempts {run['ooms']} setbacks" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report"], "name one run"),
        (["report", "events.jsonl", "--state-dir", "."], "name one run"),
        (["report", "absent.jsonl"], "No such file"),
        (["report", "."], "it is a folder"),
        (["report", "--state-dir", "."], "is not a state folder"),
        (["report", "events.jsonl", "-o", "events.jsonl"], "would replace events.jsonl"),
        (["report", "events.jsonl", "-o", "-"], "it takes a file"),
        (["report", "events.jsonl", "-o", "a" * 300], "cannot write the report to aaa"),
        (["run", "--report", "absent/report.html", "--", "touch", "started"], "there is no folder absent"),
        (["simulate", TRACE, "--set", "max_workers=2,8", "--report", "report.html"], "draws one replay, not 2"),
    ],
)
def test_bad_usage_names_its_cause_and_writes_nothing(tmp_path, arguments, message):
    saved = Run(1).save(tmp_path / "events.jsonl")
    result = autoscaler(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == [saved]


def test_a_link_that_leads_nowhere_is_refused_before_the_run():
    Path("link.html").symlink_to("absent/report.html")
    result = autoscaler("run", "--report", "link.html", "--", "touch", "started")
    assert (result.returncode, "there is no folder" in result.stderr, Path("started").exists()) == (2, True, False)


def test_a_write_that_fails_names_the_report(tmp_path):
    recorder = Recorder(tmp_path / "report.html")
    recorder.path.mkdir()
    with pytest.raises(OSError, match=r"cannot write the report to .*report\.html: Is a directory"):
        recorder.write("pool", "succeeded")
