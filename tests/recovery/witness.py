"""A worker that gives its own evidence, so that no test has to take the pool's word. Run as a program."""

import fcntl
import os
import signal
import sys

folder, name = sys.argv[1], os.environ["AUTOSCALER_WORKER_ID"]
# These signals make it end as a real worker might. It is blocked from them until it has left its record.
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
