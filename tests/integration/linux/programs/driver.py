"""Runs workers that need more memory than they start with, and prints what became of them. Then it holds a pool."""

import json
import signal
import sys
from dataclasses import asdict

from autoscaler import Pool, Profile


def holding(size_mb, seconds):
    # The worker keeps its memory for many samples, so that watching cannot miss it.
    return [sys.executable, "-Sc", f"import time; data = b'x' * ({size_mb} << 20); time.sleep({seconds})"]


profiles = {
    "climbs": Profile(command=holding(150, 1), memory=64, max_memory=256),
    "grows": Profile(command=holding(150, 1), memory=64, max_memory=256, memory_growth="in-place"),
    "crowds": Profile(command=holding(115, 3), memory=128),
    "stays": Profile(command=["sh", "-c", "setsid sleep 9999 & exec sleep 9999"], memory=16),
}
with Pool(profiles) as pool:
    for name, count in {"climbs": 1, "grows": 1, "crowds": 3 if "--crowd" in sys.argv else 0}.items():
        pool.scale(name, count)
        pool.wait_done(name)
    pool.scale("stays", 2)
    pool.wait_ready("stays")
    report = {"status": asdict(pool.status()), "events": [asdict(event) for event in pool.events()]}
    print(json.dumps(report), flush=True)
    signal.pause()
