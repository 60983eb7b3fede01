"""Waits for a test cluster's daemons, and shows their logs if they do not come up."""

import time
from contextlib import suppress


def await_daemons(condition, daemons, cluster, seconds):
    """Each daemon has a `log`, and a `process` once it is started."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if condition():
                return
        started = [daemon for daemon in daemons if daemon.process]
        dead = [daemon for daemon in started if daemon.process.poll() is not None]
        if dead or time.monotonic() > deadline:
            logs = (f"{daemon.log}:\n{daemon.log.read_text()[-3000:]}" for daemon in dead or started)
            raise RuntimeError("\n".join([f"{cluster} did not start.", *logs]))
        time.sleep(0.2)
