"""Runs `autoscaler manager` as a user would."""

import subprocess

from tests.support.cli import AUTOSCALER
from tests.support.waiting import PATIENCE


class Manager:
    """A manager process. Leaving the `with` block stops it and its containers."""

    def __init__(self, folder, kind, *flags):
        self.log = folder / "manager.log"
        self.command = [*AUTOSCALER, "manager", kind, *map(str, flags)]
        self.process = None
        self.address = ""

    @property
    def table(self):
        """The `[manager]` table with which a pool connects to this manager."""
        return {"kind": "grpc", "address": self.address}

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, stderr=log, text=True)
        greeting = self.process.stdout.readline()
        assert greeting.startswith("Serving"), self.log.read_text()
        self.address = greeting.strip().rpartition(" on ")[2]
        return self

    def kill(self):
        self.process.kill()
        return self.wait()

    def stop(self):
        self.process.terminate()
        return self.wait()

    def wait(self):
        self.process.stdout.close()
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        try:
            self.stop()
        finally:
            self.kill()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
