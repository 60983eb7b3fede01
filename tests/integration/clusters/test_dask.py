import pytest
from distributed import Client

from autoscaler.integrations.dask import ElasticCluster
from tests.integration.clusters.lab import PATIENCE
from tests.integration.clusters.trial import eventually


@pytest.mark.timeout(420)  # It may start a cluster, and it starts a Dask worker twice.
def test_a_dask_task_that_outgrows_its_worker_finishes_on_an_enlarged_one(lab, name):
    def hog():
        import os
        import time

        block = b"x" * (400 << 20)
        # YARN only samples memory, so the first attempt has to wait for its kill.
        while os.environ["AUTOSCALER_ATTEMPT"] == "1":
            time.sleep(1)
        return len(block) >> 20

    settings = {"manager": lab.table, "host": lab.driver_host, "name": name, **lab.profile_defaults}
    with ElasticCluster(1, memory="384MiB", **settings) as cluster, Client(cluster) as client:
        cluster.wait_for_workers(1, timeout=PATIENCE)
        assert client.submit(hog).result(timeout=PATIENCE) == 400
        assert [each.memory_mb for each in lab.containers(name).values()] == [768]
    eventually(lambda: lab.leftovers(name), [])
