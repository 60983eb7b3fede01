"""The ownership of pods, and the listing and removal of applications for `autoscaler cleanup`."""

import asyncio

from autoscaler.managers.cluster.handles import LivenessLease
from autoscaler.managers.cluster.nodes import Nodes
from autoscaler.managers.kubernetes.names import Ownership, lease_name
from autoscaler.model.protocol import ContainerState, ExitStatus
from tests.integration.kubernetes.bench import driver_with
from tests.integration.kubernetes_cluster.files import IMAGE
from tests.support.waiting import wait_until


def with_driver(namespace, action):
    async def run():
        driver = driver_with(kubeconfig=str(namespace.kubeconfig))
        try:
            await driver.connect(Nodes(lambda _: None))
            return await action(driver)
        finally:
            await driver.close()

    return asyncio.run(run())


def listing_of(namespace, application_id):
    return {each.id: each for each in with_driver(namespace, lambda driver: driver.applications())}.get(application_id)


def create_pod(kubernetes, namespace, name, ownership):
    spec = {"schedulerName": "none", "containers": [{"name": "worker", "image": IMAGE}]}
    kubernetes.api(f"{namespace.path}/pods", "POST", {"metadata": ownership.metadata(name), "spec": spec})


def test_a_run_removes_its_own_orphans_and_no_pod_of_another(kubernetes, namespace, new_pool):
    pool = new_pool()
    odd_id, odd_name = "_" + "x" * 63, "Nightly_ETL_"
    create_pod(kubernetes, namespace, "theirs-1", Ownership(odd_id, odd_name))
    create_pod(kubernetes, namespace, "stray-1", Ownership(pool.id, odd_name))
    wait_until(lambda: [pod["metadata"]["name"] for pod in kubernetes.pods(namespace.name)] == ["theirs-1"])

    orphan = listing_of(namespace, odd_id)
    assert (orphan.pool, orphan.liveness, orphan.containers) == (odd_name, LivenessLease(0, 0), 1)
    assert with_driver(namespace, lambda driver: driver.remove_application(orphan))
    assert not kubernetes.pods(namespace.name)


def test_an_application_is_removed_only_if_its_lease_has_not_changed(kubernetes, namespace, new_pool):
    pool = new_pool()
    worker = pool.send()
    pool.running(worker)
    stale = listing_of(namespace, pool.id)
    assert stale.containers == 1
    lease = f"/apis/coordination.k8s.io/v1/namespaces/{namespace.name}/leases/{lease_name(pool.id)}"
    kubernetes.api(lease, "PATCH", {"spec": {"renewTime": "2100-01-01T00:00:00.000000Z"}})
    assert not with_driver(namespace, lambda driver: driver.remove_application(stale))
    assert pool.snapshot()[worker].state is ContainerState.RUNNING

    async def remove(driver):
        return await driver.remove_application(next(one for one in await driver.applications() if one.id == pool.id))

    wait_until(lambda: with_driver(namespace, remove))
    assert pool.exit_of(worker).status in (ExitStatus.APPLICATION_ENDED, ExitStatus.ABORTED)
    wait_until(lambda: not listing_of(namespace, pool.id) and not kubernetes.pods(namespace.name))
