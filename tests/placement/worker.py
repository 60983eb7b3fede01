"""Run as `worker.py FOLDER VERSION`: serves HTTP on its port, and is healthy unless a file in FOLDER says otherwise.

The file is named `ill-VERSION`, `ill-WORKER-ATTEMPT` or `ill-VERSION-WORKER`.
"""

import os
import socket
import sys
from contextlib import suppress

folder, version = sys.argv[1:]
name, attempt = os.environ["AUTOSCALER_WORKER_ID"], os.environ["AUTOSCALER_ATTEMPT"]
signs = [os.path.join(folder, f"ill-{each}") for each in (version, f"{name}-{attempt}", f"{version}-{name}")]

with socket.create_server(("127.0.0.1", int(os.environ["AUTOSCALER_PORT"]))) as server:
    while True:
        with server.accept()[0] as connection, suppress(OSError):
            well = connection.recv(4096).startswith(b"GET /healthz ") and not any(map(os.path.exists, signs))
            connection.sendall(b"HTTP/1.1 %d Whatever\r\n\r\n" % (200 if well else 503))
