"""A driver that sizes a pool with directives, as its job goes through stages. It prints the events as JSON lines.

python examples/pool_driver.py > events.jsonl && autoscaler report events.jsonl
"""

import json
import sys
from dataclasses import asdict

from autoscaler import Pool, Profile

# Stands for a long-lived worker, such as a queue's consumer. Each one needs 30 MiB more than the one before it.
WORKER = """
import os, time
cache = b"x" * ((10 + 30 * int(os.environ["AUTOSCALER_WORKER_INDEX"])) << 20)
time.sleep(3600)
"""
extract = Profile([sys.executable, "-c", WORKER], memory="32MiB", cores=0.25, ready_after="1s")

with Pool({"extract": extract}, name="stages") as pool:
    pool.apply("extract=2")
    pool.wait_ready()

    pool.apply("extract=4")  # Workers that run out of memory come back larger.
    pool.wait_ready()

    pool.preempt("extract-2")  # As a busy cluster would. Its replacement has the size that it had reached.
    next(event for event in pool.events(follow=True) if event.cause == "preempted")
    pool.wait_ready()

    pool.apply("extract=1", "load=2,extract+(memory=96MiB)")  # The next stage's profile derives from the first.
    pool.wait_ready()

for event in pool.events():
    print(json.dumps(asdict(event)))
