"""A worker program that the test observes and controls through files, in the folder that is its first argument.

It writes its arguments and environment to WORKER.ATTEMPT.PID.start. When a file WORKER.order appears, it deletes the
file and then carries out the instructions in it.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time


def answer_probes(server):
    while True:
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            connection.recv(4096)
            connection.sendall(b"HTTP/1.0 %d Probed\r\n\r\n" % settings["answer"])


settings = {}
# Exit 0 on SIGTERM, so that a preempted worker looks as if it had finished. That is the hard case to classify.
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
        settings |= order
        if "hold_mb" in order:
            held = b"x" * (order["hold_mb"] << 20)
        if "say" in order:
            os.write(order["stream"], order["say"].encode())
        if "listen" in order:
            server = socket.create_server((order["listen"], int(os.environ["AUTOSCALER_PORT"])))
            threading.Thread(target=answer_probes, args=(server,)).start()
