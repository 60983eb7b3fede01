"""A profile's files and archives reach a local worker's folder."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import pytest

from autoscaler import InvalidInput, Pool, Profile, WorkerFailed
from autoscaler.api.pool_file import read_pool_file, resolve_here
from autoscaler.config.directive import with_overlay
from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import ResolvedProfile
from autoscaler.model.protocol import Shipment
from autoscaler.rpc.control_messages import decode_definitions, encode_definitions
from tests.support.cli import autoscaler
from tests.support.waiting import PATIENCE, wait_until
from tests.support.workers import SLEEP, shell, worker

pytestmark = pytest.mark.usefixtures("processes")

SCRIPT = b"#!/bin/sh\necho packed\n"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(path, entries):
    """Writes an archive. Each entry is an executable's bytes or, in a tar file, a symbolic link's target as text."""
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in entries.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o755 << 16
                archive.writestr(member, content)
        return
    with tarfile.open(path, "w" if path.endswith(".tar") else "w:gz") as archive:
        for name, content in entries.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size, member.mode = len(content), 0o755
                archive.addfile(member, io.BytesIO(content))


def output_of(profile, **options):
    lines = []
    with Pool({"etl": profile}, on_output=lambda line: lines.append(line.text), **options) as pool:
        pool.wait_done(timeout=PATIENCE)
    return lines


def test_each_worker_has_its_own_folder_and_all_share_one_unpacking(tmp_path):
    Path("my data.txt").write_text("plain\n")
    pack("a.zip", {"bin/go": SCRIPT})
    pack("env.tgz", {"bin/go": SCRIPT, "bin/sh": "/bin/sh"})
    script = 'set -e; cat "my data.txt"; a.zip/bin/go; env/bin/sh env/bin/go; pwd; cd env; pwd -P'
    profile = Profile(shell(script), workers=3, files=[Path("my data.txt")], archives=["a.zip", "env.tgz#env"])
    lines = output_of(profile, state_dir="state")
    folders = [line for line in lines if line.startswith("/")]
    assert (lines.count("plain"), lines.count("packed")) == (3, 6)
    assert sorted(map(folders.count, set(folders))) == [1, 1, 1, 3]
    assert not (tmp_path / "state/manager/shipments").exists()


def test_a_change_is_rolled_out_and_the_old_folder_goes():
    for name in ("one", "two"):
        Path(name).write_text(name)
    with Pool({"etl": Profile(SLEEP, workers=1, files=["one#data"])}, state_dir="state") as pool:
        pool.wait_ready(timeout=PATIENCE)
        pool.update({"etl": Profile(SLEEP, files=["two#data"])})
        pool.wait_ready(timeout=PATIENCE)
        assert worker(pool, "etl-0").attempt == 2
        wait_until(lambda: len(list(Path("state/manager/shipments").glob("worker-*"))) == 1)
        assert [each.read_text() for each in Path("state/manager/shipments").glob("worker-*/data")] == ["two"]
        with pytest.raises(InvalidInput, match=r"profiles\.etl\.files: cannot read .*three"):
            pool.update({"etl": Profile(SLEEP, files=["three"])})
    with Pool({"etl": Profile(SLEEP, workers=1, files=["one#data"])}, state_dir="state") as pool:
        pool.wait_ready(timeout=PATIENCE)
        assert [each.read_text() for each in Path("state/manager/shipments").glob("worker-*/data")] == ["two"]


@pytest.mark.parametrize("case", ["tar up", "zip up", "absolute", "through a link", "damaged"])
def test_a_bad_archive_fails_its_worker_and_writes_nothing_outside(tmp_path, case):
    path = "a.zip" if case == "zip up" else "a.tar"
    entries = {
        "absolute": {str(tmp_path / "escaped"): SCRIPT},
        "through a link": {"out": str(tmp_path), "out/escaped": SCRIPT},
    }
    pack(path, entries.get(case, {"../escaped": SCRIPT}))
    if case == "damaged":
        Path(path).write_text("<html>")
    with pytest.raises(WorkerFailed, match=f"cannot ship .*{'not a tar file' if case == 'damaged' else 'outside'}"):
        output_of(Profile("true", workers=1, max_failures=1, archives=[path]), state_dir="state")
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"files": ["gone"]}, "files: cannot read .*gone'?: No such file"),
        ({"files": ["/#root"]}, "is a folder"),
        ({"files": ["hdfs://cluster/a"]}, "only a cluster can fetch"),
        ({"files": ["a/x", "b/x"]}, "would both be called 'x'"),
        ({"files": ["x"], "archives": ["a.zip#x"]}, "archives: .* would both be called 'x'"),
        ({"files": ["a#../b"]}, "cannot be a name"),
        ({"files": ["a#$HOME"]}, "cannot be a name"),
        ({"files": ["a#"]}, "cannot be a name"),
        ({"files": ["a#.."]}, "is reserved"),
        ({"files": ["#a"]}, "a path must have"),
        ({"files": ["a"] * 1001}, "more than the limit"),
        ({"archives": ["a.rar"]}, "must end in one of"),
        ({"files": ["a"], "cwd": "/"}, "cwd: cannot be combined"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(keys, message):
    with pytest.raises(InvalidInput, match=message):
        Pool({"etl": Profile("true", **keys)}).status()


def test_paths_start_from_the_pool_file_and_cross_the_wire(tmp_path):
    (folder := tmp_path / "c#").mkdir()
    keys = 'files = ["a.py", "file:///b%20c", "x#y#z"]\narchives = "hdfs://host:8020/env.zip#env"'
    (folder / "pool.toml").write_text(f'[profiles.etl]\ncommand = "true"\n{keys}')
    definitions = resolve_here(read_pool_file("c#/pool.toml").profiles)
    assert definitions["etl"].spec.shipments() == (
        Shipment(f"{folder}/a.py", "a.py", False),
        Shipment("/b c", "b c", False),
        Shipment(f"{folder}/x#y", "z", False),
        Shipment("hdfs://host:8020/env.zip", "env", True),
    )
    assert decode_definitions(encode_definitions(definitions)) == definitions


def test_an_overlay_takes_only_absolute_paths():
    basis = resolve({"etl": Profile("true", archives=["/a.zip"])})["etl"].spec
    derived = with_overlay(basis, [("files", "/a, /b#c")], ["archives"], "big")
    assert derived == ResolvedProfile(("true",), files=("/a#a", "/b#c"))
    with pytest.raises(InvalidInput, match=r"big\.files: 'a' must be an absolute path"):
        with_overlay(basis, [("files", "a")], [], "big")


def test_the_command_line_ships_and_checks(tmp_path):
    Path("a,b").write_text("plain\n")
    pack("env.tar.gz", {"go": b"#!/bin/sh\ncat a,b\n"})
    result = autoscaler("run", "--file", "a,b", "--archive", "env.tar.gz#env", "--", "env/go")
    assert (result.returncode, result.stderr) == (0, "")
    assert "[worker-0] plain" in result.stdout
    assert autoscaler("run", "--file", "gone", "--", "true").stderr.startswith("autoscaler: --file: cannot read")

    Path("pool.toml").write_text('[profiles.etl]\ncommand = "true"\nfiles = ["a,b#data"]')
    checked = json.loads(autoscaler("check", "--json", "pool.toml").stdout)
    assert checked["profiles"]["etl"]["files"] == [f"{tmp_path}/a,b#data"]
    Path("a,b").unlink()
    assert "pool.toml: profiles.etl.files: cannot read" in autoscaler("check", "pool.toml").stderr
