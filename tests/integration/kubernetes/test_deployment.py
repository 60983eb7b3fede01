"""The manifests in examples/kubernetes. The host's Python, mounted into BusyBox, stands in for the image."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from tests.integration.clusters.trial import eventually
from tests.integration.kubernetes_cluster import files
from tests.integration.kubernetes_cluster.client import MANIFESTS, host_python
from tests.integration.kubernetes_cluster.cluster import NODES

PROGRAM = str(Path(sys.executable).with_name("autoscaler"))
NAMESPACE = "autoscaler"


def manifests():
    """Yields the example manifests, adapted to the test cluster, in the order in which `kubectl apply` reads them."""
    for path in sorted(MANIFESTS.glob("*.yaml")):
        for manifest in yaml.safe_load_all(path.read_text().replace("busybox:1.37", files.IMAGE)):
            if manifest["kind"] == "StatefulSet":
                pod, (volumes, mounts) = manifest["spec"]["template"]["spec"], host_python()
                [container] = pod["containers"]
                pod["volumes"] += volumes
                container["volumeMounts"] += mounts
                container |= {"image": files.IMAGE, "command": [PROGRAM]}
            yield manifest


def volume(folder):
    """Returns the volume that a storage class would provide. It is a local one, as a hostPath ignores `fsGroup`."""
    node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODES[0]]}
    spec = {
        "local": {"path": str(folder)},
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
    }
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "state"}, "spec": spec}


class Deployment:
    def __init__(self, cluster):
        self.cluster = cluster

    def kubectl(self, *arguments):
        return self.cluster.kubectl(f"--namespace={NAMESPACE}", *arguments)

    def autoscaler(self, *arguments):
        return self.kubectl("exec", "autoscaler-0", "--", PROGRAM, *arguments)

    def await_service(self):
        def running():
            return [pod["metadata"]["name"] for pod in self._running("app.kubernetes.io/name=autoscaler")]

        eventually(running, ["autoscaler-0"])
        eventually(lambda: bool(self.kubectl("logs", "autoscaler-0")), True)
        self.autoscaler("wait", "etl", "--timeout", "60")

    def workers(self):
        return {pod["metadata"]["uid"] for pod in self._running("autoscaler/pool=example")}

    def _running(self, labels):
        path = f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={labels}&fieldSelector=status.phase=Running"
        return self.cluster.api(path)["items"]


@pytest.fixture
def deployment(kubernetes, tmp_path):
    everything = yaml.safe_dump_all([volume(tmp_path), *manifests()])
    kubernetes.kubectl("apply", "--filename=-", input=everything)
    yield Deployment(kubernetes)
    print(kubernetes.kubectl("events", f"--namespace={NAMESPACE}"))  # pytest shows it if the test has failed.
    kubernetes.kubectl("delete", "--filename=-", "--wait=false", "--ignore-not-found", input=everything)
    eventually(lambda: kubernetes.pods(NAMESPACE), [])


def test_workers_outlive_the_services_pod_and_go_with_its_stateful_set(deployment):
    deployment.await_service()
    before = deployment.workers()
    assert len(before) == 2
    assert "etl-0 is at work" in deployment.autoscaler("logs", "etl-0")

    deployment.kubectl("delete", "pod/autoscaler-0")
    deployment.await_service()
    assert deployment.workers() == before

    deployment.autoscaler("scale", "etl", "3")
    deployment.autoscaler("wait", "etl", "--timeout", "60")
    after = deployment.workers()
    assert before < after
    assert len(after) == 3

    deployment.kubectl("delete", "statefulset/autoscaler")
    eventually(lambda: json.loads(deployment.kubectl("get", "pods,leases", "--output=json"))["items"], [])
