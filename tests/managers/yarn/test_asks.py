import time

from autoscaler.managers.cluster.handles import ContainerHandle
from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.yarn.asks import Asks
from autoscaler.model.protocol import ContainerRequest, ContainerState, ContainerStatus, Launch

NODES = ("a", "b", "c")


def handle(cores=1.0):
    request = ContainerRequest(1, Launch("etl", ("true",), cores=cores), 0, 1, 64)
    return ContainerHandle(1, request, ContainerStatus(1, ContainerState.REQUESTED))


def test_a_grant_for_an_earlier_target_belongs_to_no_container():
    asks, moved = Asks(), handle()
    asks.add(moved, Target(frozenset("a")), NODES)
    first = asks.waiting[moved].id
    asks.add(moved, Target(frozenset("b")), NODES)
    assert (asks.handle_for(first), asks.handle_for(asks.waiting[moved].id)) == (None, moved)


def test_the_next_manager_repeats_the_same_ask():
    before, after, waiting = Asks(), Asks(), handle(cores=1.5)
    before.add(waiting, Target(avoided=frozenset("c"), disfavored="a"), NODES)
    after.restore(waiting)
    ask = after.waiting[waiting]
    assert (ask.id, ask.cores, ask.preferred) == (before.waiting[waiting].id, 2, ("b",))
    assert [node for node in NODES if ask.target.allows(node)] == ["a", "b"]


def test_an_avoided_node_is_not_blacklisted_while_a_worker_is_pinned_to_it():
    asks, pinned = Asks(), handle()
    asks.add(handle(), Target(avoided=frozenset("ab")), NODES)
    asks.add(pinned, Target(frozenset("a")), NODES)
    assert asks.blacklist() == {"b"}
    asks.withdraw(pinned)
    assert asks.blacklist() == {"a", "b"}


def test_a_disfavored_node_is_asked_for_only_after_the_others_have_had_their_chance():
    asks, waiting = Asks(), handle()
    asks.add(waiting, Target(frozenset("ab"), disfavored="a"), NODES)
    asks.widen(time.time())
    assert set(asks.waiting[waiting].nodes) == {"b"}
    asks.widen(time.time() + 60)
    assert set(asks.waiting[waiting].nodes) == {"a", "b"}
