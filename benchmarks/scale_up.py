"""Times a scale-up from zero, until the last worker's process runs."""

from __future__ import annotations

from functools import partial

from benchmarks.peer_supervisors import sample_peers
from benchmarks.results import Result, Series, interleave
from benchmarks.supervisors import BarePopen, DurablePool, Supervisor
from benchmarks.workers import StartupPipe, now, pause_between_samples


def run(quick: bool) -> list[Result]:
    rounds, peer_rounds, workers = (1, 1, 2) if quick else (11, 3, 50)
    pool_start_seconds: list[float] = []

    def sample(kind: type[Supervisor]) -> float:
        # A new supervisor each time, so that no sample gains from what an earlier one set up.
        with StartupPipe() as pipe, kind.ready(pipe.command, workers) as supervisor:
            if isinstance(supervisor, DurablePool):
                pool_start_seconds.append(supervisor.seconds_to_start)
            pause_between_samples()
            start = now()
            supervisor.start_workers()
            return max(startup.time for startup in pipe.take(workers)) - start

    pool, bare = interleave(rounds, partial(sample, DurablePool), partial(sample, BarePopen))
    peers = sample_peers(peer_rounds, lambda kind: partial(sample, kind))
    measured, floor = Series(DurablePool.label, pool), Series(BarePopen.label, bare)
    return [
        Result(f"0 to {workers} workers started", measured, floor, max_ratio=1.3, peers=peers),
        Result("Starting an empty pool", Series(DurablePool.label, pool_start_seconds[1:])),
    ]
