import os
import stat
import tarfile
import venv
import zipfile

import pytest

from autoscaler import Pool, Profile, WorkerFailed
from tests.integration.clusters.lab import PATIENCE

WORKER = """
import os, sys, helper, packed
print(helper.WORD, packed.WORD, open("data/a.txt").read(), open("my settings.json").read())
print(os.path.basename(os.getcwd()).startswith("container_"), sys.prefix == os.path.abspath("env"))
"""


def packed_environment(folder):
    venv.create(folder / "venv", symlinks=True)
    next(folder.glob("venv/lib/*/site-packages")).joinpath("packed.py").write_text("WORD = 'packed'")
    with tarfile.open(folder / "venv.tar.gz", "w:gz") as archive:
        archive.add(folder / "venv", ".")
    return folder / "venv.tar.gz"


def test_workers_run_from_shipped_code_which_is_staged_once_and_then_deleted(lab, tmp_path, name):
    files = {"worker.py": WORKER, "helper.py": "WORD = 'helper'", "a: $b%20.json": "settings"}
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    with zipfile.ZipFile(tmp_path / "DATA.ZIP", "w") as archive:
        archive.writestr("a.txt", "zipped")
    profile = Profile(
        command=["env/bin/python", "worker.py"],
        files=[tmp_path / "worker.py", tmp_path / "helper.py", f"{tmp_path}/a: $b%20.json#my settings.json"],
        archives=[f"{packed_environment(tmp_path)}#env", f"{tmp_path}/DATA.ZIP#data"],
        memory=64,
        max_failures=1,
    )
    remote = Profile(command=["true"], files=["nofs://cluster/a.txt"], memory=64, max_failures=1)
    staging = tmp_path / "staging area"
    manager = {"kind": "yarn", "staging_dir": str(staging)}
    with Pool({"etl": profile, "remote": remote}, name=name, manager=manager) as pool:
        pool.scale("etl", 2)
        pool.wait_done("etl", PATIENCE)
        os.remove(tmp_path / "helper.py")
        pool.scale("etl", 3)
        pool.wait_done("etl", PATIENCE)
        for worker in ("etl-0", "etl-1", "etl-2"):
            assert [line.text for line in pool.logs(worker)] == ["helper packed zipped settings", "True True"]
        (folder,) = staging.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert len([file for file in folder.iterdir() if file.suffix != ".crc"]) == 5

        pool.scale("remote", 1)
        with pytest.raises(WorkerFailed, match=r"cannot ship 'nofs://cluster/a\.txt'"):
            pool.wait_done("remote", PATIENCE)
    assert not list(staging.iterdir())
