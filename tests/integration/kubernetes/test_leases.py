"""Whose a pod is, and what `autoscaler cleanup` sees."""

import asyncio

from autoscaler.managers.cluster.handles import LivenessLease
from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.managers.kubernetes.names import Ownership, lease_name
from autoscaler.model.protocol import ContainerState, ExitStatus
from tests.integration.kubernetes.bench import driver_with
from tests.integration.kubernetes_cluster.files import IMAGE
from tests.support.waiting import wait_until


def visit(space, action):
    async def run():
        driver = driver_with(kubeconfig=str(space.kubeconfig))
        try:
            await driver.connect(Nodes(lambda _: None))
            return await action(driver)
        finally:
            await driver.close()

    return asyncio.run(run())


def sighting(space, application_id):
    return {each.id: each for each in visit(space, lambda driver: driver.applications())}.get(application_id)


def plant(kubernetes, space, name, ownership):
    spec = {"schedulerName": "none", "containers": [{"name": "worker", "image": IMAGE}]}
    kubernetes.api(f"{space.path}/pods", "POST", {"metadata": ownership.metadata(name), "spec": spec})


def test_a_run_removes_its_own_strays_and_no_pod_of_another(kubernetes, space, new_pool):
    pool = new_pool()
    odd_id, odd_name = "_" + "x" * 63, "Nightly_ETL_"
    plant(kubernetes, space, "theirs-1", Ownership(odd_id, odd_name))
    plant(kubernetes, space, "stray-1", Ownership(pool.id, odd_name))
    wait_until(lambda: [pod["metadata"]["name"] for pod in kubernetes.pods(space.name)] == ["theirs-1"])

    orphan = sighting(space, odd_id)
    assert (orphan.pool, orphan.liveness, orphan.containers) == (odd_name, LivenessLease(0, 0), 1)
    assert visit(space, lambda driver: driver.remove_application(orphan))
    assert not kubernetes.pods(space.name)


def test_an_application_is_removed_only_if_its_mark_has_not_changed(kubernetes, space, new_pool):
    pool = new_pool()
    worker = pool.send()
    pool.running(worker)
    stale = sighting(space, pool.id)
    assert stale.containers == 1
    lease = f"/apis/coordination.k8s.io/v1/namespaces/{space.name}/leases/{lease_name(pool.id)}"
    kubernetes.api(lease, "PATCH", {"spec": {"renewTime": "2100-01-01T00:00:00.000000Z"}})
    assert not visit(space, lambda driver: driver.remove_application(stale))
    assert pool.snapshot()[worker].state is ContainerState.RUNNING

    async def remove(driver):
        return await driver.remove_application(next(one for one in await driver.applications() if one.id == pool.id))

    wait_until(lambda: visit(space, remove))
    assert pool.exit_of(worker).status in (ExitStatus.APPLICATION_ENDED, ExitStatus.ABORTED)
    wait_until(lambda: not sighting(space, pool.id) and not kubernetes.pods(space.name))
