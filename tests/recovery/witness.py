"""A worker program that records its own start, so that tests need not rely on the pool's status."""

import fcntl
import os
import signal
import sys

folder, name = sys.argv[1], os.environ["AUTOSCALER_WORKER_ID"]
# These signals make it end as a real worker might. They are blocked until it has written its record.
CODES = {signal.SIGUSR1: 0, signal.SIGUSR2: 3, signal.SIGHUP: 137}
signal.pthread_sigmask(signal.SIG_BLOCK, CODES)
try:
    fcntl.flock(os.open(f"{folder}/{name}.lock", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    standing = "alone"
except BlockingIOError:
    standing = "doubled"
attempt, memory_mb = os.environ["AUTOSCALER_ATTEMPT"], os.environ["AUTOSCALER_MEMORY_MB"]
record = f"{name} {attempt} {os.getpid()} {memory_mb} {standing}\n"
os.write(os.open(f"{folder}/starts", os.O_WRONLY | os.O_APPEND), record.encode())
os._exit(CODES[signal.sigwait(CODES)])
