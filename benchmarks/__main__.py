"""Runs the benchmarks and prints a Markdown table. A missed target is reported, and is no error."""

from __future__ import annotations

import argparse
import compileall
import json
import os
import platform
import sys
import time
from pathlib import Path

import psutil

import autoscaler
from autoscaler import Pool, Profile
from benchmarks.peers import absences
from benchmarks.results import Result, markdown_table
from benchmarks.runner import BenchmarkFailed, find, results_of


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
    benchmarks = find()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(benchmarks)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="small sizes and few samples, only to see that it runs")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write every sample to this file")
    parser.add_argument("--allow-absent", action="store_true", help="go on without the peers that cannot run here")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in benchmarks:
            parser.error(f"no benchmark is named {name!r}; choose from {', '.join(benchmarks)}")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json: {arguments.json} must be a file in a folder that exists")
    names = arguments.names or benchmarks
    if not arguments.allow_absent and (reasons := absences(names)):
        sys.exit("\n".join([*reasons, "To measure without them, run: python -m benchmarks --allow-absent"]))

    # Precompile, as pip does. Under PYTHONDONTWRITEBYTECODE, every process would otherwise compile the checkout again.
    compileall.compile_dir(Path(autoscaler.__file__).parent, quiet=1)
    machine = describe_machine()
    results: list[Result] = []
    failed: list[str] = []

    def save() -> None:
        if arguments.json:
            rows = [result.as_json() for result in results]
            report = {"machine": machine, "quick": arguments.quick, "results": rows, "failed": failed}
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")

    try:
        for name in names:
            print(f"Running {name}...", file=sys.stderr)
            start = time.monotonic()
            try:
                for result in results_of(f"benchmarks.{name}", arguments.quick):
                    results.append(result)
                    save()
            except BenchmarkFailed:
                failed.append(name)
                save()
            print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    finally:
        print(f"{machine}.\n\n{markdown_table(results)}")
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
