"""Runs the benchmarks and prints a Markdown table. A missed target is reported, and is no error."""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
from pathlib import Path

import psutil

from autoscaler import Pool, Profile
from benchmarks import dask_bursts, exit_cost, respawn, scale_up
from benchmarks.results import markdown_table

BENCHMARKS = {
    "respawn": respawn.run,
    "scale_up": scale_up.run,
    "exit_cost": exit_cost.run,
    "dask_bursts": dask_bursts.run,
}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    with Pool({"w": Profile([sys.executable])}) as pool:
        enforcement = pool.status().memory_enforcement
    return (
        f"{cpu}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, memory limits by {enforcement}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="small sizes and few samples, only to see that it runs")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write every sample to this file")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is named {name!r}; choose from {', '.join(BENCHMARKS)}")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json: {arguments.json} must be a file in a folder that exists")

    machine, results = describe_machine(), []
    for name in arguments.names or BENCHMARKS:
        print(f"Running {name}...", file=sys.stderr)
        results += BENCHMARKS[name](arguments.quick)
    print(f"{machine}.\n\n{markdown_table(results)}")
    if arguments.json:
        report = {"machine": machine, "quick": arguments.quick, "results": [result.as_json() for result in results]}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
