import pytest

from autoscaler.managers.cluster.driver import CannotLaunch
from autoscaler.managers.cluster.nodes import Target
from autoscaler.managers.nomad import names
from autoscaler.managers.nomad.jobs import job
from autoscaler.managers.nomad.options import Options
from autoscaler.model.protocol import ContainerRequest, Launch, Registration


def task(options, memory_mb=64, **launch):
    request = ContainerRequest(1, Launch("etl", ("true",), **launch), 0, 1, memory_mb)
    return job(options, Registration("app", "pool", 1, "c"), 1, request, Target())["TaskGroups"][0]["Tasks"][-1]


def test_an_image_chooses_docker_and_overrides_the_config():
    made = task(Options(config={"image": "old", "init": True}), image="new", needs_port=True)
    assert made["Driver"] == "docker"
    assert {"image": "new", "init": True, "entrypoint": ["/bin/sh"], "ports": ["probe"]}.items() <= made[
        "Config"
    ].items()


def test_no_image_chooses_exec_and_docker_requires_one():
    assert task(Options())["Driver"] == "exec"
    with pytest.raises(CannotLaunch, match="needs an image"):
        task(Options(driver="docker"))


def test_resources_become_devices():
    devices = task(Options(), resources={"nvidia.com/gpu": 2, "acme/fpga/x1": 1})["Resources"]["Devices"]
    assert devices == [{"Name": "nvidia/gpu", "Count": 2}, {"Name": "acme/fpga/x1", "Count": 1}]


@pytest.mark.parametrize("name", ["a~1", "autoscaler-a", "autoscaler-a~01", "autoscaler-a~1/x", "autoscaler-../x~1"])
def test_a_job_with_a_similar_name_has_no_owner(name):
    assert names.owner(name) is None
    assert names.owner("autoscaler-a-1~2") == ("a-1", 2)


def test_a_tiny_worker_gets_enough_for_nomad_to_start_it():
    assert task(Options(), memory_mb=16)["Resources"]["MemoryMB"] == 32
