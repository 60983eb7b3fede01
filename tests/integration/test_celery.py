"""A stock Celery worker, whose pool process must not get the signal that asks its main process to finish."""

import subprocess
import sys

from autoscaler import Pool, Profile
from tests.support.waiting import PATIENCE, wait_until

APP = """
import pathlib, time
from celery import Celery, signals

app = Celery(broker="filesystem://")
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}

@signals.worker_shutting_down.connect
def note_the_signal(**details):
    pathlib.Path("signalled").touch()

@app.task
def work():
    pathlib.Path("started").touch()
    while not pathlib.Path("signalled").exists():
        time.sleep(0.05)
    pathlib.Path("finished").touch()
"""


def test_a_prefork_worker_finishes_its_task_in_a_scale_down(processes, tmp_path):
    (tmp_path / "jobs.py").write_text(APP)
    (tmp_path / "queue").mkdir()
    subprocess.run([sys.executable, "-c", "import jobs; jobs.work.delay()"], cwd=tmp_path, check=True)
    command = [sys.executable, "-m", "celery", "--app=jobs", "worker", "--pool=prefork", "--concurrency=1"]
    with Pool({"celery": Profile(command, workers=1, cwd=tmp_path, grace="1h", stop_target="main")}) as pool:
        wait_until((tmp_path / "started").exists)
        pool.scale("celery", 0)
        pool.wait_done(timeout=PATIENCE)
    assert (tmp_path / "finished").exists()
