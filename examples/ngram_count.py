"""Counts the word n-grams of a folder exactly, on a pool that grows, shrinks and loses workers as it goes."""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import tomllib
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ngram_worker import POLL_SECONDS, count_ngrams

from autoscaler import AutoscalerError, Event, Pool, Profile, ProfileStatus, Refused

PROFILE = "count"
SHARDS = 8
FIRST_WORKERS, MOST_WORKERS = 2, 4
WORKER_SCRIPT = Path(__file__).resolve().with_name("ngram_worker.py")


class Job:
    """The driver's side of the folder that it shares with the workers; ngram_worker.py has the layout."""

    def __init__(self, folder: Path, shards: list[list[str]]) -> None:
        self.folder = folder
        self._shards = len(shards)
        for part in ("shards", "todo", "claimed", "drafts", "done"):
            (folder / part).mkdir()
        for number, files in enumerate(shards):
            (folder / "shards" / f"{number:03}").write_text(json.dumps(files))
            (folder / "todo" / f"{number:03}").touch()

    def all_taken(self) -> bool:
        return not os.listdir(self.folder / "todo")

    def all_done(self) -> bool:
        return len(os.listdir(self.folder / "done")) == self._shards

    def claims(self) -> dict[str, Path]:
        """Each busy worker's ticket."""
        return {ticket.suffix[1:]: ticket for ticket in (self.folder / "claimed").iterdir()}

    def take_back(self, ticket: Path) -> None:
        with suppress(FileNotFoundError):  # Its worker finished it after all.
            ticket.rename(self.folder / "todo" / ticket.stem)

    def merge(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for result in (self.folder / "done").iterdir():
            with result.open(encoding="utf-8") as lines:
                for line in lines:
                    ngram, count = line.split("\t")
                    total[ngram] = total.get(ngram, 0) + int(count)
        return total


def count_on_pool(
    job: Job, n: int, manager: str | dict[str, Any], image: str | None, report: Path | None
) -> Counter[str]:
    profile = Profile(
        [sys.executable, WORKER_SCRIPT, job.folder, str(n)],
        memory="16MiB",  # Enough for a small shard. The pool finds out what the large ones need.
        memory_factor=3,  # Each OOM kill wastes the work so far, so take few steps.
        max_memory="8GiB",
        cores=0.5,
        image=image,
        drain_timeout=0,  # A shard can be redone, so no worker need be waited for.
    )
    pool_events: list[Event] = []
    with Pool({PROFILE: profile}, name="ngrams", manager=manager) as pool:
        narrator = threading.Thread(target=narrate, args=(pool.events(follow=True), pool_events), daemon=True)
        narrator.start()

        pool.scale(PROFILE, FIRST_WORKERS)
        pool.wait_ready(PROFILE)
        pool.scale(PROFILE, MOST_WORKERS)
        pool.wait_ready(PROFILE)
        try:
            rehearse_preemption(pool, job)
        except AutoscalerError as error:
            if error.reason != "UNSUPPORTED":  # On a real cluster, only the scheduler preempts.
                raise

        wait_until(pool, job, job.all_taken)
        release_idle_workers(pool, job)
        wait_until(pool, job, job.all_done)
        pool.scale(PROFILE, 0)
        pool.wait_ready(PROFILE)
        status = profile_status(pool)
    narrator.join()

    causes = ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in sorted(status.replacements.items()))
    peak = f" The most that one used was {status.peak_mb} MiB." if status.peak_mb else ""
    print(f"\nReplaced workers: {causes or 'none'}.{peak}")
    if report:
        draw(pool_events, job.folder / "ngrams.jsonl", report)
    return job.merge()


def draw(events: list[Event], saved: Path, report: Path) -> None:
    saved.write_text("".join(json.dumps(asdict(event)) + "\n" for event in events))
    sys.stdout.flush()
    if subprocess.call([sys.executable, "-m", "autoscaler", "report", saved, f"--output={report}"]):
        sys.exit(1)


def narrate(events: Iterator[Event], seen: list[Event]) -> None:
    for event in events:
        seen.append(event)
        print(f"{event.time - seen[0].time:6.2f}s  {event.message}", flush=True)


def profile_status(pool: Pool) -> ProfileStatus:
    return pool.status().profiles[PROFILE]


def wait_until(pool: Pool, job: Job, condition: Callable[[], bool]) -> None:
    """Meanwhile requeues the shards of workers that were scaled away, and raises if the pool gives up on one."""
    while not condition():
        claims, status = job.claims(), profile_status(pool)
        if status.states.get("failed"):
            pool.wait_done(PROFILE)  # Raises WorkerFailed, with the cause and the end of the worker's stderr.
        for gone in claims.keys() - {worker.name for worker in status.workers}:
            job.take_back(claims[gone])
        time.sleep(POLL_SECONDS)


def rehearse_preemption(pool: Pool, job: Job) -> None:
    """Preempts a worker, in mid-shard if any is. Tries again if that worker runs out of memory first."""
    wait_until(pool, job, lambda: bool(job.claims()) or job.all_done())
    while not profile_status(pool).replacements.get("preempted"):
        pool.wait_ready(PROFILE)
        with suppress(Refused):  # The victim is between two attempts.
            preempt_one(pool, job)


def preempt_one(pool: Pool, job: Job) -> None:
    busy = job.claims()
    victim = max(profile_status(pool).workers, key=lambda worker: (worker.name in busy, worker.index))
    pool.preempt(victim.name)
    wait_until(pool, job, lambda: pool.explain(victim.name).worker.attempt > victim.attempt)


def release_idle_workers(pool: Pool, job: Job) -> None:
    """Shrinks the pool to the shards that are left. Told who is busy, the pool stops the others first."""
    pool.wait_ready(PROFILE)
    wait_until(pool, job, lambda: len(job.claims()) < MOST_WORKERS)
    busy = job.claims()
    for worker in profile_status(pool).workers:
        pool.report_worker(worker.name, busy=worker.name in busy)
    pool.scale(PROFILE, max(len(busy), 1))


def find_files(folder: Path, *, library: bool) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=lambda error: print(f"Skipping a folder: {error}")):
        if library:
            folders[:] = set(folders) - {"site-packages", "dist-packages"}
            names = [name for name in names if name.endswith(".py")]
        yield from (Path(parent, name) for name in names)


def is_text(file: Path) -> bool:
    try:
        if not file.is_file():  # Reading a pipe would never end.
            return False
        with file.open(encoding="utf-8") as text:
            return not any("\0" in block for block in iter(lambda: text.read(1 << 16), ""))
    except (OSError, UnicodeDecodeError):
        return False


def split(folder: Path, files: list[Path]) -> list[list[str]]:
    """Shards by top-level name. Like most real keys, that is skewed: one package may outweigh all the rest."""
    shards = defaultdict(list)
    for file in files:
        shards[zlib.crc32(os.fsencode(file.relative_to(folder).parts[0])) % SHARDS].append(str(file))
    return sorted(shards.values(), key=size_mib, reverse=True)


def size_mib(files: list[str]) -> float:
    return sum(map(os.path.getsize, files)) / 2**20


def manager_table(pool_file: str) -> dict[str, Any]:
    try:
        return dict(tomllib.loads(Path(pool_file).read_text(encoding="utf-8-sig")).get("manager", {}))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {pool_file}: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: Python's own library sources")
    parser.add_argument("-n", type=int, default=3, help="words in an n-gram (default: 3)")
    parser.add_argument("--output", type=Path, help="write every n-gram and its count here, tab-separated")
    parser.add_argument("--report", type=Path, help="draw the run here, as one HTML page")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--manager", default="local", help="the kind of resource manager (default: local)")
    where.add_argument("--pool-file", dest="manager", type=manager_table, help="a [manager] table, with full paths")
    parser.add_argument("--image", help="the workers' container image, on Kubernetes or Nomad")
    parser.add_argument(
        "--work-dir",
        type=Path,
        help="where to keep partial results; on a cluster, every node must see it, the input and this Python",
    )
    arguments = parser.parse_args()
    if arguments.n < 1:
        parser.error("-n must be at least 1")
    parents = [file.parent for file in (arguments.output, arguments.report) if file]
    for folder in (arguments.folder, arguments.work_dir, *parents):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    folder = (arguments.folder or Path(sysconfig.get_path("stdlib"))).resolve()
    found = sorted(find_files(folder, library=arguments.folder is None))
    files = [file for file in found if is_text(file)]
    if len(files) < len(found):
        print(f"Skipping {len(found) - len(files):,} of {len(found):,} files: binary, not UTF-8, or unreadable.")
    if not files:
        print(f"Nothing to count: {folder} has no UTF-8 text files.", file=sys.stderr)
        return 2

    shards = split(folder, files)
    print(f"Counting {arguments.n}-grams in {len(files):,} files under {folder}")
    print(f"Shards: {len(shards)}, of {size_mib(shards[-1]):.1f} to {size_mib(shards[0]):.1f} MiB of text\n")
    with tempfile.TemporaryDirectory(prefix="ngrams-", dir=arguments.work_dir) as work:
        job = Job(Path(work).resolve(), shards)
        counts = count_on_pool(job, arguments.n, arguments.manager, arguments.image, arguments.report)

    print(f"{counts.total():,} n-grams, {len(counts):,} distinct. The commonest:")
    for ngram, count in counts.most_common(5):
        print(f"{count:10,}  {ngram}")
    if arguments.output:
        with arguments.output.open("w", encoding="utf-8") as out:
            out.writelines(f"{ngram}\t{count}\n" for ngram, count in sorted(counts.items()))

    print("\nCounting again in a single process...", flush=True)
    if counts.items() != count_ngrams(map(str, files), arguments.n).items():
        print("The pool's result differs from that of a single process.", file=sys.stderr)
        return 1
    print("The pool's result equals that of a single process.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(run(parse_arguments()))
    except (AutoscalerError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
