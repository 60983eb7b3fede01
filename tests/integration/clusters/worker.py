"""A worker that gives its own evidence, in the folder that is its first argument. Run as a program.

WORKER.ATTEMPT.PID.start holds what it was given. It obeys a file WORKER.order, which it deletes first.
"""

import json
import os
import signal
import sys
import time

# The hard case: a preempted worker that seems to have finished.
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
stem = os.path.join(sys.argv[1], os.environ["AUTOSCALER_WORKER_ID"])
start = f"{stem}.{os.environ['AUTOSCALER_ATTEMPT']}.{os.getpid()}"
with open(start, "w") as file:
    json.dump({"arguments": sys.argv[2:], "environment": dict(os.environ)}, file)
os.rename(start, f"{start}.start")

while True:
    time.sleep(0.2)
    if os.path.exists(f"{stem}.order"):
        with open(f"{stem}.order") as file:
            order = json.load(file)
        os.unlink(f"{stem}.order")
        if "exit" in order:
            os._exit(order["exit"])
        held = b"x" * (order["hold_mb"] << 20)
