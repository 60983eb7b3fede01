"""The worker of ngram_count.py: takes shards from a shared folder and counts them, until the pool stops it.

    shards/SHARD            the shard's files
    todo/SHARD              a ticket, which a worker claims by renaming it to...
    claimed/SHARD.WORKER
    done/SHARD              the shard's counts

It may be killed at any line, so each step is one atomic rename. It knows nothing of the pool but its environment.
"""

import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

WORD = re.compile(r"\w+")
POLL_SECONDS = 0.02


def count_ngrams(files: Iterable[str], n: int) -> Counter[str]:
    """Counts each run of `n` words. A run may cross lines, but not files."""
    counts: Counter[str] = Counter()
    for file in files:
        words = WORD.findall(Path(file).read_text(encoding="utf-8"))
        counts.update(" ".join(words[start : start + n]) for start in range(len(words) - n + 1))
    return counts


def claim(job: Path, worker: str) -> Path | None:
    # A replacement has the same name, so it resumes the shard that killed its predecessor, with more memory.
    if unfinished := next((job / "claimed").glob(f"*.{worker}"), None):
        return unfinished
    for ticket in sorted((job / "todo").iterdir()):
        try:
            return ticket.rename(job / "claimed" / f"{ticket.name}.{worker}")
        except FileNotFoundError:
            continue  # Another worker was quicker.
    return None


def count_shard(job: Path, shard: str, n: int, draft: Path) -> None:
    counts = count_ngrams(json.loads((job / "shards" / shard).read_bytes()), n)
    with draft.open("w", encoding="utf-8") as out:
        out.writelines(f"{ngram}\t{count}\n" for ngram, count in counts.items())
    # A shard may be counted twice, but its result is whole and the same each time.
    draft.replace(job / "done" / shard)


def main(job: Path, n: int) -> None:
    worker = os.environ["AUTOSCALER_WORKER_ID"]
    # On a lost node, an earlier attempt may still be writing.
    draft = job / "drafts" / f"{worker}.{os.environ['AUTOSCALER_ATTEMPT']}"
    while True:
        if ticket := claim(job, worker):
            count_shard(job, ticket.stem, n, draft)
            ticket.unlink(missing_ok=True)
        else:
            time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
