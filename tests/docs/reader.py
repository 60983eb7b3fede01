"""Runs `sample.py`, with the names that the samples leave to the reader. Its argument is the sample's mark."""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import autoscaler


class Queue:
    tasks = 2

    def unfinished(self):
        self.tasks -= 1
        return self.tasks


class Consumer:
    def start(self):
        with autoscaler.Client() as client:
            client.report_worker(os.environ["AUTOSCALER_WORKER_ID"], healthy=True)

    def stop_taking_work_and_finish(self):
        print("finishing")


def run(**names):
    runpy.run_path("sample.py", names, "__main__")
    Path("finished").touch()


if __name__ == "__main__":
    if sys.argv[1] == "with a pool":
        with autoscaler.Pool.from_file("pool.toml") as pool:
            pool.scale("etl", 2)
            run(pool=pool, queue=Queue(), deadline=time.time() + 3600)
    elif sys.argv[1] == "in a worker":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It may be scaled away before its last line.
        run(consumer=Consumer())
    else:
        run()
