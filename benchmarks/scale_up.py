"""From no workers to the last one's first sign of life."""

from __future__ import annotations

from functools import partial

from benchmarks.peer_supervisors import sample_peers
from benchmarks.results import Result, Series, interleave
from benchmarks.supervisors import BarePopen, DurablePool, Keeper
from benchmarks.workers import SignsOfLife, let_settle, now


def run(quick: bool) -> list[Result]:
    rounds, peer_rounds, workers = (1, 1, 2) if quick else (11, 3, 50)
    start_ups: list[float] = []

    def sample(kind: type[Keeper]) -> float:
        # A new one each time, so that no sample gains from what an earlier one set up.
        with SignsOfLife() as signs, kind.ready(signs.command, workers) as keeper:
            if isinstance(keeper, DurablePool):
                start_ups.append(keeper.seconds_to_start)
            let_settle()
            start = now()
            keeper.start_workers()
            return max(sign.time for sign in signs.take(workers)) - start

    pool, bare = interleave(rounds, partial(sample, DurablePool), partial(sample, BarePopen))
    peers = sample_peers(peer_rounds, lambda kind: partial(sample, kind))
    measured, floor = Series(DurablePool.label, pool), Series(BarePopen.label, bare)
    return [
        Result(f"0 to {workers} workers started", measured, floor, max_ratio=1.3, peers=peers),
        Result("Starting an empty pool", Series(DurablePool.label, start_ups[1:])),
    ]
