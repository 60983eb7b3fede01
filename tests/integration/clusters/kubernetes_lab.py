import secrets
from contextlib import contextmanager

from tests.integration.clusters.lab import Container, Feature, Lab
from tests.integration.clusters.trial import eventually
from tests.integration.kubernetes_cluster import files
from tests.integration.kubernetes_cluster.client import host_python
from tests.integration.kubernetes_cluster.cluster import NODES

MEGABYTES = {"Mi": 1, "Gi": 1024}


class KubernetesLab(Lab):
    """Runs the product with only the rights of the roles in examples/kubernetes."""

    kind = "kubernetes"
    features = frozenset(Feature)
    nodes = NODES
    node_mb = files.NODE_MB
    driver_host = files.API_HOST  # The tests share the API server's network namespace.

    def __init__(self, shared, cluster):
        super().__init__(shared, cluster)
        self.namespace = f"lab-{secrets.token_hex(4)}"
        self._pods = f"/api/v1/namespaces/{self.namespace}/pods"
        self.environment = {"KUBECONFIG": str(cluster.application(self.namespace))}
        # Mount the parent folder, which also contains every test's `tmp_path`.
        volumes, mounts = host_python(shared.parent)
        worker = {"name": "worker", "volumeMounts": mounts}
        self.table["pod_template"] = {"spec": {"volumes": volumes, "containers": [worker]}}
        self.profile_defaults = {"image": files.IMAGE}

    def containers(self, pool):
        return {
            pod["metadata"]["name"]: Container(pod["spec"]["nodeName"], _memory_mb(pod))
            for pod in self._unfinished(pool)
            if "nodeName" in pod["spec"]
        }

    def pending(self, pool):
        return sum("nodeName" not in pod["spec"] for pod in self._unfinished(pool))

    def leftovers(self, pool):
        kinds = {"pods": "/api/v1", "configmaps": "/api/v1", "leases": "/apis/coordination.k8s.io/v1"}
        return [
            f"{kind}/{each['metadata']['name']}"
            for kind, group in kinds.items()
            for each in self._owned(f"{group}/namespaces/{self.namespace}/{kind}", pool)
        ]

    @contextmanager
    def rival(self):
        classes = "/apis/scheduling.k8s.io/v1/priorityclasses"
        container = {"name": "rival", "image": files.IMAGE, "resources": {"requests": {"memory": f"{self.node_mb}Mi"}}}
        spec = {"priorityClassName": "urgent", "terminationGracePeriodSeconds": 1, "containers": [container]}
        self.cluster.api(classes, "POST", {"metadata": {"name": "urgent"}, "value": 1000})
        try:
            self.cluster.api(self._pods, "POST", {"metadata": {"name": "rival"}, "spec": spec})
            yield
        finally:
            self.cluster.kubectl("delete", f"--namespace={self.namespace}", "pod/rival", "priorityclass/urgent")

    def unstartable(self):
        return {"image": "localhost/missing:1"}, "ErrImagePull|ImagePullBackOff"

    def only(self, node):
        return f"node.labels.kubernetes.io/hostname == {node}"

    def listening_host(self, node):
        return "0.0.0.0"  # In the pod's own network namespace.

    @contextmanager
    def evicted(self, native_id, node):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": native_id}}
        self.cluster.api(f"{self._pods}/{native_id}/eviction", "POST", eviction)
        yield

    @contextmanager
    def cordoned(self, node):
        path = f"/api/v1/nodes/{node}"
        self.cluster.api(path, "PATCH", {"spec": {"unschedulable": True}})
        try:
            yield
        finally:
            self.cluster.api(path, "PATCH", {"spec": {"unschedulable": None}})
            eventually(lambda: self.cluster.api(path)["spec"].get("taints"), None)

    @contextmanager
    def offering(self, resource, amount):
        def advertise(amount):
            status = {"capacity": {resource: amount}, "allocatable": {resource: amount}}
            self.cluster.api(f"/api/v1/nodes/{self.nodes[0]}/status", "PATCH", {"status": status})

        advertise(str(amount))
        try:
            yield
        finally:
            advertise(None)

    def _owned(self, path, pool):
        return self.cluster.api(f"{path}?labelSelector=autoscaler/pool={pool}")["items"]

    def _unfinished(self, pool):
        return [pod for pod in self._owned(self._pods, pool) if pod["status"]["phase"] not in ("Succeeded", "Failed")]


def _memory_mb(pod):
    quantity = pod["spec"]["containers"][0]["resources"]["limits"]["memory"]
    return int(quantity[:-2]) * MEGABYTES[quantity[-2:]]
