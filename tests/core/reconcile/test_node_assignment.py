"""Per-node profiles, and what a node's changes do to workers."""

import sys

import pytest

from autoscaler.config.directive import parse_directive
from autoscaler.core.commands import Apply, Remove
from autoscaler.model.protocol import ExitStatus, Node, WatchBatch
from tests.core.stage import FIXED, Stage, serving

BLUE, GREEN = {"colour": "blue"}, {"colour": "green"}
ON_BLUE, ON_GREEN = ["node.labels.colour == blue"], ["node.labels.colour == green"]
NODES = (Node("a", 4096, BLUE), Node("b", 4096, BLUE), Node("c", 1024, GREEN))


def agents(**settings) -> Stage:
    return Stage(**{"nodes": NODES, "per_node": True, "constraints": ON_BLUE, **settings}).converge()


def on(pool: Stage, node: str) -> list:
    return [each for each in pool.kept() if each.node == node]


def two_colours(each: int) -> Stage:
    nodes = [Node(f"{labels['colour']}{n}", 4096, labels) for labels in (BLUE, GREEN) for n in range(each)]
    pool = Stage(nodes=nodes, per_node=True, constraints=ON_BLUE)
    pool.update(profile="green", constraints=ON_GREEN)
    pool.grant(*pool.pending())
    return pool


def test_a_per_node_profile_runs_one_worker_on_each_matching_node_and_asks_for_no_other():
    pool = agents()
    assert ([each.node for each in pool.requests], pool.status().set_point, pool.is_ready()) == (["a", "b"], 2, True)


def test_a_number_above_one_is_said_to_only_switch_a_per_node_profile_on():
    pool = agents()
    notes = [pool.execute(Apply((parse_directive(f"etl={number}"),)))[0].notes for number in (7, 1, 0)]
    assert notes == [("etl runs one worker on each matching node; the number only switches it on",), (), ()]


def test_a_per_node_profile_is_off_at_zero_and_on_at_any_other_scale():
    pool = agents(workers=0)
    hosts = [pool.hosts()]
    for set_point in (7, 0, 1):
        pool.scale(set_point)
        hosts.append(pool.converge().hosts())
    assert hosts == [[], ["a", "b"], [], ["a", "b"]]


@pytest.mark.parametrize("node", ["c", "new"])
def test_a_node_that_joins_or_starts_to_match_gains_a_worker(node):
    pool = agents()
    assert [each.node for each in pool.set_node(node, labels=BLUE).requests] == [node]


def test_a_node_that_stops_matching_loses_its_worker():
    pool = agents()
    pool.set_node("a", labels=GREEN)
    assert (pool.converge().hosts(), len(pool.requests), pool.is_ready()) == (["b"], 2, True)


def test_a_node_that_matches_again_gets_a_worker_once_the_last_has_ended():
    pool = agents()
    pool.set_node("a", labels=GREEN)
    assert pool.set_node("a", labels=BLUE).requests == []
    assert pool.converge().hosts() == ["a", "b"]


@pytest.mark.parametrize("down", [False, True], ids=["seen", "while_down"])
@pytest.mark.parametrize("change", [{"labels": GREEN}, {"state": "draining"}, {"gone": True}], ids=str)
@pytest.mark.parametrize(("per_node", "hosts"), [(True, ["b"]), (False, ["b", "b"])], ids=["per_node", "counted"])
def test_an_unsuited_drained_or_lost_nodes_workers_go_and_counted_ones_move(per_node, hosts, change, down):
    pool = agents(per_node=per_node, workers=2)
    pool.set_node("a", seen=not down, **change)
    lost = [each for each in pool.existing() if "gone" in change and pool.live[each.id].node == "a"]
    if down:
        for request in lost:
            del pool.live[request.id]
        pool.restart()
    else:
        pool.finish(*lost, status=ExitStatus.ABORTED)
    assert (pool.converge("b").hosts(), pool.is_ready()) == (hosts, True)
    assert not any(worker.failures for worker in pool.status().workers)


@pytest.mark.parametrize("crashing", [False, True])
def test_a_paused_node_keeps_its_worker_blocks_no_rollout_and_catches_up_on_resuming(crashing):
    pool = agents(crashing=crashing)
    old = on(pool, "a")
    pool.set_node("a", state="paused")
    pool.update("v2")
    assert (pool.converge().kept("v1"), pool.versions(), pool.is_ready()) == (old, ["v1", "v2"], True)
    pool.set_node("a", state="active")
    assert not pool.is_ready()
    assert (pool.converge().versions(), pool.is_ready()) == (["v2", "v2"], True)


def test_a_paused_node_keeps_counted_workers_through_a_rollout():
    pool = serving(2)
    pool.set_node("a", state="paused")
    pool.update("v2")
    assert (pool.converge("b").versions(), pool.is_ready()) == (["v1", "v1"], True)
    pool.set_node("a", state="active")
    assert pool.converge().versions() == ["v2", "v2"]


@pytest.mark.parametrize("min_healthy", [1, 0.5])
def test_a_node_paused_in_mid_surge_keeps_its_old_worker(min_healthy):
    pool = agents(min_healthy=min_healthy)
    pool.update("v2")
    old = pool.kept("v1")[-1]
    pool.set_node(old.node, state="paused")
    for _ in range(2):
        pool.serve(*pool.pending())
        pool.finish(*(each for each in pool.stopping() if each.node != old.node))
    assert (pool.converge().kept("v1"), pool.is_ready()) == ([old], True)


def test_a_paused_node_gets_no_new_worker_until_it_resumes():
    pool = agents()
    pool.set_node("a", state="paused")
    pool.set_node("new", state="paused", labels=BLUE)
    pool.finish(*on(pool, "a"), status=1)
    assert (len(pool.requests), pool.is_ready()) == (2, True)
    for node in ("a", "new"):
        pool.set_node(node, state="active")
    assert pool.hosts() == ["a", "b", "new"]


def test_deleting_a_profile_stops_its_workers_on_paused_nodes():
    pool = agents()
    pool.set_node("a", state="paused")
    pool.execute(Remove("etl"))
    assert pool.converge().existing() == []


def test_a_blue_node_that_joins_50_blue_and_50_green_with_one_paused_causes_exactly_one_request():
    pool = two_colours(50)
    pool.set_node("green7", state="paused")
    pool.set_node("new", labels=BLUE)
    assert [(each.launch.profile, each.node) for each in pool.requests[100:]] == [("etl", "new")]
    assert (pool.converge().releases, pool.is_ready("etl"), pool.is_ready("green")) == ([], True, True)
    assert not {event.kind for event in pool.events} & {"failed", "exited", "notice"}


def test_a_done_per_node_worker_is_not_run_again_and_holds_up_no_other_node():
    pool = agents(max_surge=0)
    pool.finish(*on(pool, "a"), status=0)
    for state in ("paused", "draining", "active"):
        pool.set_node("a", state=state)
    pool.restart()
    pool.update("v2")
    pool.set_node("new", labels=BLUE)
    assert (pool.converge().hosts(), pool.versions(), pool.is_ready()) == (["b", "new"], ["v2", "v2"], True)
    assert [each.node for each in pool.requests].count("a") == 1


@pytest.mark.parametrize("restart", [False, True])
def test_an_empty_node_list_stops_nothing_and_runs_nothing_again(restart):
    pool = agents()
    pool.finish(*on(pool, "a"), status=0)
    pool.nodes = ()
    pool.restart() if restart else pool.snapshot()
    pool.nodes = NODES
    pool.snapshot()
    assert (pool.releases, len(pool.requests), pool.states) == ([], 2, {"done": 1, "running": 1})


def test_an_empty_node_list_is_believed_where_the_manager_owns_its_nodes():
    pool = Stage(manager=FIXED, per_node=True)
    pool.nodes = ()
    pool.restart()
    assert (pool.converge().existing(), pool.status().set_point) == ([], 0)


def test_a_per_node_profile_waits_for_its_first_node():
    pool = agents(nodes=())
    assert pool.requests == []
    pool.set_node("a", labels=BLUE)
    assert pool.hosts() == ["a"]


def test_a_per_node_worker_grows_only_as_far_as_its_own_node_allows():
    pool = agents(constraints=[], memory=768)
    pool.finish(*pool.kept(), status=-104)
    assert {each.node: each.memory_mb for each in pool.kept()} == {"a": 1536, "b": 1536, "c": 1024}


def test_new_constraints_move_a_per_node_profile_and_restart_nothing_that_stays():
    pool = agents()
    pool.update(constraints=["node.id != a"])
    assert (pool.converge().hosts(), len(pool.requests)) == (["b", "c"], 3)


@pytest.mark.parametrize(("constraints", "node"), [(ON_BLUE, "a"), (["node.id == b"], "b")], ids=["back", "onward"])
def test_new_constraints_move_counted_workers_only_as_the_rollout_reaches_them(constraints, node):
    pool = agents(per_node=False, workers=3, max_surge=0, crashing=True)
    pool.update(constraints=ON_GREEN)
    for _ in range(4):
        pool.step("c")
    pool.update(constraints=constraints)
    while pool.step(node):
        assert len(pool.healthy()) >= 3
    assert pool.hosts() == [node] * 3


def test_a_node_event_is_one_commit_of_that_nodes_workers_however_many_profiles_it_touches():
    pool = agents()
    for number in range(9):
        pool.update(profile=f"other{number}")
    pool.converge()
    joined, drained = pool.set_node("new", labels=BLUE), pool.set_node("a", state="draining")
    assert (len(joined.requests), [worker.node for worker in joined.changed_workers]) == (10, ["new"] * 10)
    assert (len(drained.releases), [worker.node for worker in drained.changed_workers]) == (10, ["a"] * 10)
    after = pool.settle()
    assert not (after.changed_workers or after.changed_profiles)


def calls_for(pool: Stage, node: Node) -> int:
    calls = []
    earlier = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        pool.core.observe(WatchBatch(nodes=(node,)), pool.now)
        pool.core.step(pool.now)
    finally:
        sys.setprofile(earlier)
    return len(calls)


def test_a_node_event_costs_the_same_work_in_a_cluster_of_any_size():
    events = [
        Node("new", 4096, BLUE),
        Node("blue0", 4096, GREEN),
        Node("blue1", 4096, BLUE, state="paused"),
        Node("blue2", 4096, BLUE, state="draining"),
        Node("blue3", gone=True),
    ]
    small, large = ([calls_for(pool, node) for node in events] for pool in (two_colours(5), two_colours(40)))
    assert small == large
