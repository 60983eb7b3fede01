from __future__ import annotations

from pathlib import Path

import pytest

from autoscaler import Pool, Profile
from tests.support.waiting import PATIENCE
from tests.support.workers import python

pytestmark = pytest.mark.usefixtures("processes")

# The "watch" enforcement samples memory, so a worker over its limit must stay alive until the next sample.
NEEDS_150_MB = python("""
    data = b'x' * (150 << 20)
    if int(os.environ['AUTOSCALER_MEMORY_MB']) < 150:
        time.sleep(600)
""")


@pytest.mark.parametrize("memory", [48, 1024])
def test_after_a_restart_new_workers_start_at_the_learnt_size(tmp_path: Path, memory: int) -> None:
    profiles = {"w": Profile(NEEDS_150_MB, memory=memory, max_memory=2048, learn_memory=True)}
    with Pool(profiles, state_dir=tmp_path / "state") as pool:
        pool.scale("w", 1)
        pool.wait_done(timeout=PATIENCE)
        learnt_mb = pool.status().profiles["w"].memory_mb
    assert 150 < learnt_mb < 300

    with Pool(profiles, state_dir=tmp_path / "state") as pool:
        pool.scale("w", 3)
        pool.wait_done(timeout=PATIENCE)
    exits = [event for event in pool.events(follow=True) if event.kind == "exited" and event.worker != "w-0"]
    assert [(event.cause, event.memory_mb) for event in exits] == [("completed", learnt_mb)] * 2
