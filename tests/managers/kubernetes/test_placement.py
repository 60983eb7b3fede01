from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.kubernetes.manifest import node_affinity
from autoscaler.managers.kubernetes.node_watch import read_node
from autoscaler.model.protocol import NodeState

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def test_a_target_narrows_each_of_the_templates_terms():
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "xy"]
    terms = node_affinity({REQUIRED: {"nodeSelectorTerms": zones}}, Target(frozenset("ab")))[REQUIRED]
    pairs = [
        each["matchExpressions"][0]["values"] + each["matchFields"][0]["values"] for each in terms["nodeSelectorTerms"]
    ]
    assert pairs == [["x", "a"], ["x", "b"], ["y", "a"], ["y", "b"]]


def test_a_tainted_node_is_paused_unless_the_template_tolerates_it():
    item = {
        "metadata": {"name": "a", "labels": {"node-role.kubernetes.io/gpu": ""}},
        "spec": {"taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]},
        "status": {"allocatable": {"memory": "2097152Ki"}, "conditions": [{"type": "Ready", "status": "True"}]},
    }
    assert read_node(item, [{"key": "gpu", "value": "no"}]).state == NodeState.PAUSED
    node = read_node(item, [{"key": "gpu", "operator": "Exists"}])
    assert (node.state, node.memory_mb, node.role) == (NodeState.ACTIVE, 2048, "gpu")
