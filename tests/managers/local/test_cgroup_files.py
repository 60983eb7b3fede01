"""Tests the code that depends on the kernel's cgroup layout, against ordinary files with the same layout."""

import os
import resource
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from autoscaler.managers.local.memory import cgroup_limit, cgroup_tree, enforcement, systemd_scope, systemd_unit
from autoscaler.managers.local.memory.cgroup_limit import CgroupV2Limit
from autoscaler.managers.local.memory.cgroup_tree import OwnCgroup, cgroup_limits, locate_cgroup
from autoscaler.managers.local.memory.kernel_files import with_descendants

MIB = 1 << 20
V1_MOUNT = "40 36 0:36 / /cg/memory rw - cgroup cgroup rw,memory\n"
V2_MOUNT = "46 36 0:42 / /cg/v\\0402 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


@pytest.mark.parametrize(
    ("memberships", "mounts", "expected"),
    [
        ("4:memory:/a:b\n0::/c\n", V1_MOUNT + V2_MOUNT, (1, "/cg/memory/a:b")),
        ("0::/user/app.scope\n", V2_MOUNT, (2, "/cg/v 2/user/app.scope")),
        ("4:memory:/docker/1\n", V1_MOUNT.replace(" / ", " /docker/1 "), (1, "/cg/memory")),
        ("0::/../outside\n", V2_MOUNT, None),
        ("4:memory:/a\n", V2_MOUNT, None),
    ],
)
def test_our_cgroup_is_located(memberships: str, mounts: str, expected: tuple[int, str] | None) -> None:
    own = locate_cgroup(memberships, mounts)
    assert ((own.version, str(own.folder)) if own else None) == expected


def test_every_ancestors_limit_counts(tmp_path: Path) -> None:
    lay_out(tmp_path, {"memory.max": "1", "cg/a/memory.max": "4096\n", "cg/a/b/memory.max": "max\n"})
    assert cgroup_limits(OwnCgroup(2, tmp_path / "cg", tmp_path / "cg/a/b")) == [4096]


@pytest.mark.parametrize(
    ("files", "lost"),
    [
        ({"a.slice/b.service/cpu.max": "max 100000\n", "a.slice/b.service/cpuset.cpus": "\n"}, ""),
        ({"a.slice/b.service/cpu.max": "50000 100000\n"}, "cpu.max"),
        ({"a.slice/b.service/io.max": "8:0 rbps=1000 wbps=max\n"}, "io.max"),
        ({"a.slice/b.service/memory.high": "max\n", "a.slice/memory.max": "4096\n"}, "memory.max"),
        ({"memory.max": "4096\n"}, ""),
    ],
)
def test_a_scope_may_escape_no_limit_below_the_common_ancestor(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, files: dict[str, str], lost: str
) -> None:
    monkeypatch.setattr(systemd_unit, "show", lambda *_: {})
    lay_out(tmp_path, files)
    unit = systemd_unit.Unit("b.service", tmp_path / "a.slice/b.service", None)
    assert unit.limit_lost_by_moving(tmp_path / "user.slice") == lost


def test_a_unit_that_can_hold_the_cgroups_does_so_if_systemd_gives_no_scope(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, writes: list[str]
) -> None:
    def refuse(*arguments: object) -> str:
        raise OSError("busctl: no bus")

    folder, earlier = tmp_path / "a.service", set(with_descendants([os.getpid()]))
    lay_out(folder, {**SCOPE, "cgroup.procs": str(os.getpid())})
    monkeypatch.setattr(cgroup_tree, "own_cgroup", lambda: OwnCgroup(2, tmp_path, folder))
    monkeypatch.setattr(systemd_unit, "_booted_with_systemd", lambda: True)
    monkeypatch.setattr(systemd_unit, "show", lambda *_: {"OOMPolicy": "continue"})
    monkeypatch.setattr(systemd_scope, "_parent_cgroup", lambda *_: tmp_path)
    monkeypatch.setattr(systemd_scope, "call", refuse)
    monkeypatch.setattr(enforcement, "_check_joinable", lambda limit: None)
    with closing(systemd_scope.Scope()) as scope:
        choice = enforcement.EnforcementChoice("cgroup", scope)
        (relay,) = set(with_descendants([os.getpid()])) - earlier
        lay_out(folder, {"cgroup.procs": f"{os.getpid()}\n{relay}"})

        assert choice.set_up(folder / "ours", {os.getpid()}, Mock()).name == "cgroup v2"
    assert f"a.service/autoscaler-driver/cgroup.procs {relay}" in writes


def lay_out(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def writes(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> list[str]:
    writes: list[str] = []
    for module in (cgroup_tree, cgroup_limit):
        monkeypatch.setattr(
            module, "write", lambda path, value: writes.append(f"{Path(path).relative_to(tmp_path)} {value}")
        )
    return writes


SCOPE = {
    "cgroup.controllers": "cpu memory\n",
    "cgroup.subtree_control": "",
    "cgroup.type": "domain\n",
    "cgroup.procs": "10\n11\n",
}


def test_v2_moves_the_client_program_aside_before_it_enables_memory(tmp_path: Path, writes: list[str]) -> None:
    lay_out(tmp_path, SCOPE)
    cgroup_tree.build(tmp_path / "ours", 2, movable={10, 11})
    assert writes == [
        "autoscaler-driver/cgroup.procs 10",
        "autoscaler-driver/cgroup.procs 11",
        "cgroup.subtree_control +memory",
        "ours/cgroup.subtree_control +memory",
    ]
    assert cgroup_tree.original_cgroup(OwnCgroup(2, tmp_path, tmp_path / "autoscaler-driver")) == tmp_path


def test_v2_never_moves_another_programs_process(tmp_path: Path, writes: list[str]) -> None:
    lay_out(tmp_path, SCOPE)
    with pytest.raises(OSError, match="other programs' processes"):
        cgroup_tree.build(tmp_path / "ours", 2, movable={10})
    assert writes == []


def test_v2_limits_and_reads_a_container(tmp_path: Path, writes: list[str]) -> None:
    limit = CgroupV2Limit(str(tmp_path / "1"), 100)
    assert writes == [f"1/memory.max {100 * MIB}", "1/memory.oom.group 1", "1/memory.swap.max 0"]
    calm, killed = "oom 0\noom_kill 0\n", "oom 1\noom_kill 1\n"
    stat = f"anon {5 * MIB}\nfile {62 * MIB}\nshmem {2 * MIB}\nfile_mapped 0\n"
    lay_out(tmp_path / "1", {"memory.stat": stat, "memory.peak": str(90 * MIB), "memory.events": calm})
    limit.final_sample(resource.struct_rusage([0] * 16), largest_process=0)
    assert (limit.peak_mb, limit.oom_reason) == (30, "")

    lay_out(tmp_path / "1", {"memory.events": killed, "memory.events.local": calm})
    limit.sample()
    assert limit.rules_out_oom(), "a nested pool's worker met its own limit"
    lay_out(tmp_path / "1", {"memory.events.local": killed})
    limit.sample()
    assert "limit was 100 MiB" in limit.oom_reason

    limit.resize(300)
    assert writes[-1] == f"1/memory.max {300 * MIB}"
