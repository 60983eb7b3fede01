"""`python -m autoscaler.simulation`: replays one seed, or runs many."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Sequence

from autoscaler.simulation.run import simulate
from autoscaler.simulation.world import Fault


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m autoscaler.simulation",
        description="Runs the controller against a simulated cluster, with the faults that a seed picks.",
    )
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--seed", type=int, metavar="N", help="replay one seed, and print its trace")
    choice.add_argument("--seeds", type=_seed_range, metavar="FIRST-LAST", help="run many, and print a summary")
    options = parser.parse_args(arguments)
    return _replay(options.seed) if options.seeds is None else _sweep(options.seeds)


def _seed_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]+)-([0-9]+)", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError("give the first and the last seed, such as 0-9999")
    return range(int(match[1]), int(match[2]) + 1)


def _replay(seed: int) -> int:
    violation = simulate(seed, print).violation
    if violation and violation.__cause__:
        traceback.print_exception(violation.__cause__, file=sys.stdout)
    print(f"seed {seed} failed: {violation}" if violation else f"seed {seed} passed")
    return 1 if violation else 0


def _sweep(seeds: range) -> int:
    fired: Counter[Fault] = Counter()
    failures = steps = containers = 0
    for seed in seeds:
        result = simulate(seed)
        fired += result.fired
        steps += result.steps
        containers += result.containers
        if result.violation:
            failures += 1
            print(f"seed {seed} failed: {result.violation}\n  replay: {result.replay_command}", flush=True)
    for fault in Fault:
        print(f"{fired[fault]:>10,}  {fault}")
    print(f"{len(seeds):,} seeds, {failures:,} failed; {steps:,} steps, {containers:,} containers")
    return 1 if failures else 0


if __name__ == "__main__":
    # End quietly when a reader such as `head` exits. The simulator has no real sockets that could raise the signal.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(main())
