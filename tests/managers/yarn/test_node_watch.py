from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.managers.yarn.node_watch import REJOIN_TIMEOUT, NodeWatch
from autoscaler.model.protocol import Node


def watching(*names):
    watch = NodeWatch(None, Nodes(lambda node: None))
    watch.update([Node(name) for name in names], 0)
    return watch


def test_a_restarted_resource_manager_does_not_empty_the_cluster():
    watch = watching("a", "b")
    watch.update([], 100)
    watch.update([Node("a")], 101)
    assert set(watch.nodes.known) == {"a", "b"}
    watch.update([Node("a")], 100 + REJOIN_TIMEOUT)
    assert set(watch.nodes.known) == {"a"}


def test_a_lost_node_goes_at_once_unless_it_is_back_on_another_port():
    watch = watching("a", "b")
    watch.update([Node("a", gone=True), Node("b"), Node("b", gone=True)], 1)
    assert set(watch.nodes.known) == {"b"}
