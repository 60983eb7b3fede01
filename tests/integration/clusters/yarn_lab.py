from contextlib import contextmanager

from examples import yarn_config
from examples.yarn_cluster import NODES
from tests.integration.clusters.lab import Container, Feature, Lab

ENDED = ("FINISHED", "FAILED", "KILLED")


class YarnLab(Lab):
    kind = "yarn"
    features = frozenset({Feature.SEVERAL_NODES})
    nodes = NODES
    node_mb = yarn_config.NODE_MB

    def __init__(self, shared, cluster):
        super().__init__(shared, cluster)
        self.environment = cluster.environment

    def applications(self, pool):
        """Returns the pool's YARN applications, including those that have ended."""
        return [app for app in _items(self.cluster.rest("apps")["apps"], "app") if pool in app["name"]]

    def containers(self, pool):
        found = {}
        for app in self._live(pool):
            path = f"apps/{app['id']}/appattempts"
            for attempt in _items(self.cluster.rest(path)["appAttempts"], "appAttempt")[-1:]:
                listing = self.cluster.rest(f"{path}/{attempt['appAttemptId']}/containers")
                for each in _items(listing.get("containers", listing), "container"):
                    node = each["assignedNodeId"].rpartition(":")[0]
                    found[each["containerId"]] = Container(node, int(each["allocatedMB"]))
        return found

    def pending(self, pool):
        requests = (request for app in self._live(pool) for request in _items(app, "resourceRequests"))
        # A request for a node is repeated for its rack and for "*".
        return sum(request["numContainers"] for request in requests if request["resourceName"] == "*")

    def leftovers(self, pool):
        return [app["id"] for app in self._live(pool)]

    def only(self, node):
        return f"node.hostname == {node}"

    @contextmanager
    def rival(self):
        application = self.cluster.rest("apps/new-application", method="POST")["application-id"]
        submission = {
            "application-id": application,
            "application-name": "rival",
            "queue": yarn_config.URGENT_QUEUE,
            "am-container-spec": {"commands": {"command": "sleep 600"}},
            "resource": {"memory": self.node_mb, "vCores": 1},
        }
        self.cluster.rest("apps", submission)
        try:
            yield
        finally:
            self.kill(application)

    def kill(self, application):
        self.cluster.rest(f"apps/{application}/state", {"state": "KILLED"}, "PUT")

    def unstartable(self):
        return {"files": ["nowhere://data/words.txt"]}, "No FileSystem for scheme"

    def listening_host(self, node):
        return node

    def _live(self, pool):
        return [app for app in self.applications(pool) if app["state"] not in ENDED]


def _items(parent, key):
    """YARN's JSON leaves out an empty list, and may give a list of one as its item."""
    items = (parent or {}).get(key) or []
    return items if isinstance(items, list) else [items]
