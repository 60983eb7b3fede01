"""Times a worker's replacement, from SIGKILL until the new process runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from benchmarks.peer_supervisors import sample_peers
from benchmarks.results import Result, Series, interleave
from benchmarks.supervisors import BarePopen, DurablePool, Supervisor
from benchmarks.workers import StartupPipe, now, pause_between_samples


def run(quick: bool) -> list[Result]:
    rounds, peer_rounds = (2, 1) if quick else (40, 11)
    with ExitStack() as stack:
        pool, bare = interleave(rounds, _sampler(stack, rounds, DurablePool), _sampler(stack, rounds, BarePopen))
    with ExitStack() as stack:
        peers = sample_peers(peer_rounds, partial(_sampler, stack, peer_rounds))
    measured, floor = Series(DurablePool.label, pool), Series(BarePopen.label, bare)
    return [Result("SIGKILL to replacement started", measured, floor, max_ratio=2, peers=peers)]


def _sampler(stack: ExitStack, rounds: int, kind: type[Supervisor]) -> Callable[[], float]:
    pipe = stack.enter_context(StartupPipe())
    # A worker's first retry is immediate but later ones back off, so each is killed only once.
    supervisor = stack.enter_context(kind.ready(pipe.command, rounds + 1))
    supervisor.start_workers()
    victims = pipe.take(rounds + 1)

    def sample() -> float:
        kill = supervisor.prepare_kill(victims.pop().pid)
        pause_between_samples()
        start = now()
        kill()
        return pipe.take(1)[0].time - start

    return sample
