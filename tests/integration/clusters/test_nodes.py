"""Evictions, and cordoned, dead and avoided nodes. Each test has its own profile, and leaves it with no workers."""

import secrets
from collections import Counter

import pytest

from tests.integration.clusters.lab import Feature
from tests.integration.clusters.trial import Trial, containers, eventually, replaced


@pytest.fixture(scope="module")
def trial(lab, tmp_path_factory):
    half = {"memory": f"{lab.node_mb // 2}MiB"}
    profiles = {"evicted": {}, "cordoned": half, "moved": half}
    with Trial(lab, tmp_path_factory.mktemp("pool"), f"pool-{secrets.token_hex(4)}", profiles) as trial:
        yield trial


def occupancy(trial):
    """Returns the number of containers on each node, and the number that are pending."""
    return Counter(each.node for each in trial.lab.containers(trial.name).values()), trial.lab.pending(trial.name)


def states(trial):
    return {node.id: node.state for node in trial.pool.status().nodes}


def wait_for_every_node(trial):
    eventually(lambda: states(trial), dict.fromkeys(trial.lab.nodes, "active"))


@pytest.mark.needs(Feature.EVICTION)
def test_an_evicted_worker_that_exits_0_is_replaced_once_at_the_same_size(trial, lab):
    with trial.running("evicted", 1) as before:
        with lab.evicted(before["evicted-0"].native_id, before["evicted-0"].node):
            eventually(lambda: trial.status("evicted").replacements, {"preempted": 1})
            worker = trial.settled("evicted")["evicted-0"]
        assert (worker.attempt, worker.memory_mb, worker.failures) == (2, lab.small_mb, 0)
        assert sorted(trial.starts("evicted-0")) == [1, 2]
        assert trial.status("evicted").replacements == {"preempted": 1}
    wait_for_every_node(trial)


@pytest.mark.needs(Feature.CORDON)
def test_a_cordoned_node_is_paused_keeps_its_workers_and_takes_no_more(trial, lab):
    with trial.running("cordoned", 1) as before:
        node = before["cordoned-0"].node
        with lab.cordoned(node):
            eventually(lambda: states(trial)[node], "paused")
            trial.pool.scale("cordoned", 2 * len(lab.nodes))
            eventually(lambda: occupancy(trial), (dict.fromkeys(lab.nodes, 2) | {node: 1}, 1))
        wait_for_every_node(trial)
        assert containers(before).items() < containers(trial.settled("cordoned")).items()
        assert not trial.status("cordoned").replacements


@pytest.mark.needs(Feature.SEVERAL_NODES)
def test_the_workers_of_a_dead_node_move_and_the_others_stay(trial, lab):
    # With room for just one more, every node has a worker, and one of the lost ones can move at once.
    with trial.running("moved", 2 * len(lab.nodes) - 1) as before:
        [(node, _)] = occupancy(trial)[0].most_common(1)
        with lab.node_down(node):
            eventually(lambda: trial.status("moved").replacements, {"lost": 2})
            eventually(lambda: occupancy(trial), ({other: 2 for other in lab.nodes if other != node}, 1))
        after = trial.settled("moved")
        assert replaced(before, after) == {name for name, worker in before.items() if worker.node == node}
        assert {(each.memory_mb, each.failures) for each in after.values()} == {(lab.node_mb // 2, 0)}


@pytest.mark.needs(Feature.SEVERAL_NODES)
def test_a_node_where_workers_keep_failing_is_avoided(lab, tmp_path, name):
    """This test has its own pool, since avoidance lasts for minutes."""
    profile = {"memory": f"{lab.node_mb // 2}MiB", "workers": 2 * len(lab.nodes)}
    with Trial(lab, tmp_path, name, {"etl": profile}) as trial:
        workers, bad = trial.settled("etl"), lab.nodes[0]
        first, second = (each for each in workers if workers[each].node == bad)
        for failures, victim in enumerate((first, second), start=1):
            trial.order(victim, exit=3)
            eventually(lambda: len(trial.exits("etl")), failures)
            assert trial.settled("etl")[victim].node == bad
        trial.order(first, exit=3)
        eventually(lambda: list(trial.pool.status().avoided_nodes), [bad])
        eventually(lambda: occupancy(trial), (dict.fromkeys(lab.nodes, 2) | {bad: 1}, 1))

        finisher = next(each for each in workers.values() if each.node != bad)
        trial.order(finisher.name, exit=0)
        eventually(lambda: len(trial.starts(first)), 3)
        assert trial.settled("etl")[first].node == finisher.node
