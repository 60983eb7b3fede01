"""Counts the word n-grams of a folder exactly, on workers that run out of memory and are killed as it goes."""

import argparse
import logging
import os
import re
import signal
import sys
import sysconfig
import tomllib
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from autoscaler import AutoscalerError, Executor

LIBRARY = Path(sysconfig.get_path("stdlib"))


def count(texts: list[bytes], n: int, die_once: bool = False) -> Counter[str]:
    """The task: counts each run of `n` words. It gets the texts themselves, since its node may not have the files."""
    if die_once and os.environ["AUTOSCALER_ATTEMPT"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
        os._exit(128 + signal.SIGKILL)  # A container's first process cannot kill itself.
    counts: Counter[str] = Counter()
    for text in texts:
        words = re.findall(r"\w+", text.decode())
        counts.update(" ".join(words[start : start + n]) for start in range(len(words) - n + 1))
    return counts


def count_on_workers(shards: list[list[bytes]], n: int, where: dict[str, Any]) -> Counter[str]:
    with Executor(
        max_workers=3,
        memory="48MiB",  # Enough for a small shard. The pool finds out what the large ones need.
        memory_factor=3,
        memory_growth="restart",  # To show OOM kills. By default, a worker on this machine grows in place.
        oom_exit_codes=[],  # So that the task's own SIGKILL is not taken for one.
        **where,
    ) as executor:
        total = executor.submit(count, shards[0], n, die_once=True).result()
        for counts in executor.map(count, shards[1:], [n] * len(shards)):
            total.update(counts)
    return total


def read_shards(folder: Path) -> list[list[bytes]]:
    """Shards the text files by top-level name, smallest shard first. Like most real keys, that is skewed."""
    files = sorted(folder.rglob("*.py" if folder == LIBRARY else "*"))
    files = [file for file in files if not file.is_dir() and not (folder == LIBRARY and "site-packages" in file.parts)]
    shards = defaultdict(list)
    for file in files:
        with suppress(OSError, UnicodeDecodeError):
            if file.is_file() and "\0" not in (text := file.read_bytes()).decode():
                shards[zlib.crc32(os.fsencode(file.relative_to(folder).parts[0])) % 8].append(text)
    read = sum(map(len, shards.values()))
    print(f"Read {read:,} files under {folder}, and skipped {len(files) - read:,}: binary, not UTF-8, or unreadable.\n")
    return sorted(shards.values(), key=lambda texts: sum(map(len, texts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=LIBRARY, help="default: Python's own library sources")
    parser.add_argument("-n", type=int, choices=range(1, 10), default=3, help="words in an n-gram (default: 3)")
    parser.add_argument("--output", type=Path, help="write every n-gram and its count here, tab-separated")
    parser.add_argument("--manager", help="the kind of resource manager (default: local)")
    parser.add_argument("--pool-file", type=Path, help="supplies [manager], with full paths, and advertise")
    parser.add_argument("--image", help="the workers' image, with this Python version and autoscaler")
    flags = parser.parse_args()
    if not flags.folder.is_dir() or not (shards := read_shards(flags.folder)):
        parser.error(f"{flags.folder} {'has no UTF-8 text files' if flags.folder.is_dir() else 'is not a folder'}")

    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(relativeCreated)6d ms  %(message)s")
    file = tomllib.loads(flags.pool_file.read_text(encoding="utf-8-sig")) if flags.pool_file else {}
    where = {"manager": flags.manager or file.get("manager"), "advertise": file.get("advertise"), "image": flags.image}
    counts = count_on_workers(shards, flags.n, where)
    print(f"\n{counts.total():,} n-grams, {len(counts):,} distinct. The commonest:")
    print(*(f"{times:10,}  {ngram}" for ngram, times in counts.most_common(5)), sep="\n")
    if flags.output:
        flags.output.write_text("".join(f"{ngram}\t{times}\n" for ngram, times in sorted(counts.items())), "utf-8")

    print("\nCounting again in a single process...", flush=True)
    if counts.items() != count([text for shard in shards for text in shard], flags.n).items():
        sys.exit("The workers' result differs from that of a single process.")
    print("The workers' result equals that of a single process.")


if __name__ == "__main__":
    try:
        main()
    except (AutoscalerError, OSError, tomllib.TOMLDecodeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
