from contextlib import contextmanager

import pytest

from autoscaler import Pool, Profile, WorkerFailed
from examples import yarn_config
from examples.yarn_cluster import NODES
from tests.integration.clusters.lab import PATIENCE
from tests.integration.clusters.trial import eventually

SLEEPER = Profile(command=["sleep", "600"], memory=64)


def test_the_application_has_its_queue_name_and_tags_and_yarns_sizes(lab, name):
    keys = {"queue": yarn_config.URGENT_QUEUE, "application_name": f"{name} é", "tags": ["etl", "Nightly"]}
    profiles = {
        "odd": Profile(command=["sh", "-c", "echo {memory_mb} $AUTOSCALER_MEMORY_MB"], memory=70),
        "wide": Profile(command=["true"], memory=64, cores=100, max_failures=1),
    }
    with Pool(profiles, manager={"kind": "yarn", **keys}) as pool:
        (application,) = lab.applications(name)
        assert (application["queue"], application["name"]) == (f"root.{yarn_config.URGENT_QUEUE}", f"{name} é")
        assert set(application["applicationTags"].split(",")) == {"etl", "nightly"}
        assert pool.status().profiles["odd"].cap_mb == yarn_config.NODE_MB
        pool.scale("wide", 1)
        pool.scale("odd", 1)
        with pytest.raises(WorkerFailed, match="needs 100 cores, and YARN's maximum is 4"):
            pool.wait_done("wide", PATIENCE)
        pool.wait_done("odd", PATIENCE)
        assert [line.text for line in pool.logs("odd-0")] == ["96 96"]


def test_yarn_keeps_no_copy_of_the_environment_in_its_logs(lab, name):
    profile = Profile(
        command=["sh", "-c", "echo broken >&2; exit 3"], env={"KEY": "hunter2"}, memory=64, max_failures=1
    )
    with Pool({"etl": profile}, name=name, manager="yarn") as pool:
        pool.scale("etl", 1)
        with pytest.raises(WorkerFailed, match="broken") as failure:
            pool.wait_done(timeout=PATIENCE)
        (application,) = lab.applications(name)
        logs = list(lab.cluster.folder.glob(f"*/logs/{application['id']}/*/*"))
        assert "launch_container.sh" in [file.name for file in logs]
        texts = [str(failure.value), *(file.read_text() for file in (*logs, *lab.cluster.folder.glob("*/daemon.log")))]
        assert not [text for text in texts if "hunter2" in text]


@contextmanager
def labelled(cluster, node):
    label = yarn_config.LABEL
    (node_id,) = (each["id"] for each in cluster.nodes() if each["nodeHostName"] == node)
    cluster.rest("add-node-labels", {"nodeLabelInfo": [{"name": label, "exclusivity": True}]})
    try:
        cluster.rest(f"nodes/{node_id}/replace-labels?labels={label}", method="POST")
        yield
    finally:
        cluster.rest(f"nodes/{node_id}/replace-labels", method="POST")
        cluster.rest(f"remove-node-labels?labels={label}", method="POST")


def test_a_pool_lives_in_the_partition_of_its_label(lab, name):
    profiles = {"free": SLEEPER, "pinned": Profile(command=["sleep", "600"], memory=64, per_node=True)}
    with (
        labelled(lab.cluster, NODES[1]),
        Pool(profiles, name=name, manager={"kind": "yarn", "node_label": yarn_config.LABEL}) as pool,
    ):
        assert [(node.id, node.labels["partition"]) for node in pool.status().nodes] == [(NODES[1], yarn_config.LABEL)]
        pool.scale("free", 2)
        pool.scale("pinned", 1)
        for profile in profiles:
            pool.wait_ready(profile, PATIENCE)
        assert [container.node for container in lab.containers(name).values()] == [NODES[1]] * 3
    eventually(lambda: [node.get("nodeLabels") or [] for node in lab.cluster.nodes()], [[], []])


def test_a_pool_reports_that_an_operator_killed_its_application(lab, name):
    with Pool({"etl": SLEEPER}, name=name, manager="yarn") as pool:
        pool.scale("etl", 1)
        pool.wait_ready("etl", PATIENCE)
        lab.kill(*lab.leftovers(name))
        eventually(lambda: "ended" in pool.status().problem, True)
    assert [application["state"] for application in lab.applications(name)] == ["KILLED"]
