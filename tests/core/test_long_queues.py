"""Few of a long queue's workers wait in the manager, and stopping them starts none."""

from autoscaler.config.directive import Directive
from autoscaler.controller.resource_manager.session import BATCH_ITEMS, ManagerSession
from autoscaler.core.state.effects import Effects
from autoscaler.model.protocol import Capability, ContainerRequest, Launch, ManagerInfo, Node, Registration, Session
from tests.core.harness import Harness


def limited(workers, node_mb=512, **settings):
    pool = Harness(nodes=[Node("a", node_mb)], **settings)
    pool.core.request_limit.most = 4
    pool.scale(workers)
    return pool


def test_workers_beyond_the_limit_are_pending_without_a_request_until_others_are_granted():
    pool = limited(10)

    assert (len(pool.requests), pool.states) == (4, {"pending": 10})
    assert pool.status().waiting_for.startswith("etl-0 and 9 more: ")
    assert pool.worker(9).state == "pending" and pool.worker(9).waiting_for
    pool.start(0, 1)
    assert [each.index for each in pool.requests] == [0, 1, 2, 3, 4, 5]


def test_as_many_are_requested_as_the_nodes_could_hold():
    assert len(limited(10, node_mb=8 * 256).requests) == 8


def test_a_gang_is_requested_whole():
    manager = ManagerInfo("test", capabilities=frozenset({Capability.PLACEHOLDERS}))

    assert len(limited(10, node_mb=0, gang="soft", manager=manager).requests) == 10


def test_one_profile_s_queue_does_not_block_another_profile():
    pool = limited(10)
    pool.apply(Directive("other", 10, basis="etl"))

    assert [each.worker for each in pool.requests[4:]] == ["other-0", "other-1"]


def test_a_stop_releases_the_waiting_requests_first_and_makes_no_more():
    pool = limited(10)
    pool.start(0, 1)
    pool.core.stop(pool.now)
    pool.settle()

    assert pool.released == [5, 4, 3, 2, 0, 1]
    for index in pool.released:
        pool.end(index)
    assert (len(pool.requests), pool.states) == (6, {"stopped": 10})


def test_a_queue_that_is_scaled_away_stays_away_after_a_restart():
    pool = limited(10, parallelism=2)
    pool.scale(0)
    pool.restart()

    assert (len(pool.requests), pool.states) == (2, {"leaving": 2})


def test_a_request_that_is_withdrawn_before_it_is_sent_travels_with_its_release():
    session = ManagerSession(Registration("pool", "pool", 1, "controller", 0, 0))
    session.registered(Session("pool", 1, "manager"))
    ids, launch = range(1, 2 * BATCH_ITEMS + 2), Launch("etl", ("work",))
    session.submit(Effects(requests=[ContainerRequest(each, launch, each, 1, 64) for each in ids]))
    session.submit(Effects(releases=list(reversed(ids))))

    released = []
    while session.has_work:
        batch = session.next_call()
        assert sorted(batch.releases) == [each.id for each in batch.requests]
        released += batch.releases
        session.acknowledged(batch)
    assert sorted(released) == list(ids)
