"""A disk that is really full: a small tmpfs that only the service's mount namespace has."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from autoscaler import AutoscalerError
from autoscaler.model.errors import Reason
from tests.recovery.harness import RUN_OUT_OF_MEMORY, refusal
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until

MOUNT = 'mount -t tmpfs -o size=4m,mode=700 tmpfs "$1" && echo mounted && read -r nothing'


class SmallDisk:
    def __init__(self, folder, pid, flags):
        self.enter = ["nsenter", f"--target={pid}", *flags, f"--wd={os.getcwd()}"]
        self._filler = Path(f"/proc/{pid}/root{folder}/filler")

    def fill(self):
        with self._filler.open("ab", buffering=0) as file, suppress(OSError):
            while file.write(bytes(4096)):
                pass

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path, processes):
    # A space in the path moves the sockets out of the folder, to where this process can reach them.
    folder = tmp_path / "small disk" / "state"
    folder.mkdir(parents=True)
    as_root = os.geteuid() == 0
    command = ["unshare", "--mount", *([] if as_root else ["--map-current-user", "--keep-caps"])]
    flags = ["--mount", *([] if as_root else ["--user", "--preserve-credentials"])]
    with (
        suppress(FileNotFoundError),
        subprocess.Popen(
            [*command, "sh", "-c", MOUNT, "sh", folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as keeper,
    ):
        if keeper.stdout.readline():
            yield SmallDisk(folder, keeper.pid, flags)
            return
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("cannot mount a tmpfs here")


@pytest.fixture
def service(tmp_path, disk, witnesses):
    service = Service(tmp_path / "small disk", witnesses.pool_file(2))
    service.command[:0] = disk.enter
    with service:
        witnesses.exactly("etl-0", "etl-1")
        service.client.wait_ready(timeout=PATIENCE)
        yield service


def refuse_a_directive(client):
    with pytest.raises(AutoscalerError, match="free some space") as error:
        client.apply("etl=0", *(f"extra{number}=0,etl+(cores=2)" for number in range(100)))
    assert error.value.reason is Reason.STATE_UNWRITABLE


def test_a_full_disk_refuses_directives_and_keeps_the_workers_until_space_returns(service, disk, witnesses):
    client, running = service.client, witnesses.exactly("etl-0", "etl-1")
    disk.fill()
    refuse_a_directive(client)
    assert witnesses.exactly("etl-0", "etl-1") == running
    wait_until(lambda: "cannot write the state" in client.status().problem)
    assert {name: each.set_point for name, each in client.status().profiles.items()} == {"etl": 2}
    witnesses.end("etl-1", RUN_OUT_OF_MEMORY)

    disk.free()
    assert witnesses.running("etl-1", 2).memory_mb == 128
    assert not client.status().problem
    client.scale("etl", 3)
    assert witnesses.exactly("etl-0", "etl-1", "etl-2")[0] == running[0]
    sequences = [event.sequence for event in client.events(follow=False)]
    assert sequences == list(range(1, len(sequences) + 1))


def test_stop_works_on_a_full_disk(service, disk, witnesses, processes):
    disk.fill()
    refuse_a_directive(service.client)
    service.client.stop()
    assert not processes.workers() and not processes.managers()
    assert service.wait() == 0

    disk.free()
    service.start()
    witnesses.exactly("etl-0", "etl-1")


def test_a_start_on_a_full_disk_is_refused_and_keeps_the_workers(service, disk, witnesses):
    running = witnesses.exactly("etl-0", "etl-1")
    service.process.terminate()
    service.wait()
    disk.fill()
    assert "cannot write the state" in refusal(service)
    disk.free()
    service.start()
    assert witnesses.exactly("etl-0", "etl-1") == running
