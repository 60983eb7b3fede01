"""Times the decision to add one worker to a large pool, against the scheduler of Ray's autoscaler v2."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator

from benchmarks.core_harness import CoreHarness
from benchmarks.peers import why_absent
from benchmarks.results import Result, Series, interleave

LARGEST_FOR_RAY = 10_000  # Ray's time grows with the size, and is already seconds at this one.


def run(quick: bool) -> Iterator[Result]:
    rounds, ray_rounds, sizes = (1, 1, [100, 200]) if quick else (21, 3, [100, 1_000, 10_000, 100_000])
    # Ray runs first, so that its garbage collections do not have to walk our large pools.
    peers = {size: [_sample_ray(size, ray_rounds)] for size in sizes if size <= LARGEST_FOR_RAY}
    samples = interleave(rounds, *(CoreHarness(size).seconds_per_decision for size in sizes))
    for size, values in zip(sizes, samples, strict=True):
        smallest = Series(f"among {sizes[0]}", samples[0]) if size == sizes[-1] else None
        yield Result(
            f"Deciding on one more worker among {size:,}",
            Series("core", values),
            smallest,
            max_ratio=2 if smallest else None,
            peers=peers.get(size, ()),
            at_most=1e-4,
        )


def _sample_ray(size: int, rounds: int) -> Series:
    samples = [] if why_absent("Ray") else interleave(rounds, _ray_sampler(size))[0]
    return Series("Ray, which also packs bins", samples)


def _ray_sampler(size: int) -> Callable[[], float]:
    """Returns a timer of Ray's decision for `size` busy one-core nodes and one waiting task. No cluster is started."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.schema import AutoscalerInstance
    from ray.core.generated.autoscaler_pb2 import NodeState, NodeStatus, ResourceRequest, ResourceRequestByCount
    from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

    core = {"CPU": 1.0}
    instances = [
        AutoscalerInstance(
            cloud_instance_id=name,
            im_instance=Instance(
                instance_id=name, instance_type="w", status=Instance.RAY_RUNNING, node_kind=NodeKind.WORKER
            ),
            ray_node=NodeState(
                node_id=name.encode(),
                ray_node_type_name="w",
                status=NodeStatus.RUNNING,
                total_resources=core,
                available_resources={"CPU": 0.0},
            ),
        )
        for name in map(str, range(size))
    ]
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={"w": NodeTypeConfig("w", min_worker_nodes=0, max_worker_nodes=2 * size, resources=core)},
        resource_requests=[ResourceRequestByCount(request=ResourceRequest(resources_bundle=core), count=1)],
        current_instances=instances,
    )
    scheduler = ResourceDemandScheduler()

    def sample() -> float:
        start = time.perf_counter()
        reply = scheduler.schedule(request)
        seconds = time.perf_counter() - start
        if [launch.count for launch in reply.to_launch] != [1] or reply.to_terminate:
            raise RuntimeError(f"Ray did not decide on one more node: {reply.to_launch}")
        return seconds

    return sample
