"""Runs in the guest. Reads shell scripts from a serial port, one JSON string a line, and answers with their results."""

import glob
import json
import subprocess
import tempfile

(device,) = glob.glob("/dev/vport*p1")
with open(device, "r+b", buffering=0) as port, open(port.fileno(), "rb", closefd=False) as requests:
    for request in requests:
        # A file and not a pipe, which a process left in the background would hold open.
        with tempfile.TemporaryFile() as output:
            code = subprocess.call(["/bin/sh", "-ec", json.loads(request)], stdout=output, stderr=output)
            output.seek(0)
            answer = json.dumps([code, output.read().decode(errors="replace")]).encode() + b"\n"
        while answer:
            answer = answer[port.write(answer) :]
