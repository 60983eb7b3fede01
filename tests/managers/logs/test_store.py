import shutil
from pathlib import Path

import pytest

from autoscaler.managers.backend import ContainerKey, LogPiece
from autoscaler.managers.logs import store as logs_module
from autoscaler.managers.logs.store import ENDED_LOGS_IN_LIMITS, Logs

KEY = ContainerKey("app", 1)


def open_logs(tmp_path: Path, limit: int = 100, run: str = "run") -> Logs:
    (tmp_path / run).mkdir(exist_ok=True)
    return Logs(tmp_path / "logs", tmp_path / run, limit)


def files(logs: Logs) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in logs.folder.iterdir()}


def run_containers(logs: Logs, numbers: range, data: bytes = b"x") -> None:
    for number in numbers:
        logs.write(ContainerKey("app", number), f"w-{number}.1", False, data)
        logs.end(ContainerKey("app", number))


def test_offsets_outlast_rotation_and_a_restart(tmp_path: Path) -> None:
    logs = open_logs(tmp_path)
    data = bytes(range(230))
    logs.write(KEY, "w-0.1", False, data)
    assert files(logs) == {"w-0.1.out.1": data[150:200], "w-0.1.out": data[200:]}
    for reader in (logs, open_logs(tmp_path)):
        assert reader.read(KEY, False, 0, 10) == LogPiece(data[150:160], 160)
        assert reader.read(KEY, False, 190, 99) == LogPiece(data[190:200], 200)
        assert reader.read(KEY, False, 200, 99) == LogPiece(data[200:], 230)
        assert reader.read(KEY, False, 230, 99) == LogPiece(b"", 230)
        assert reader.read(KEY, True, 0, 99) == LogPiece(b"", 0)
    logs.close()


def test_applications_and_runs_never_share_a_name(tmp_path: Path) -> None:
    first, second = open_logs(tmp_path), open_logs(tmp_path, run="other")
    first.write(KEY, "w-0.1", False, b"a")
    first.write(ContainerKey("two", 1), "w-0.1", False, b"b")
    second.write(KEY, "w-0.1", True, b"c")
    second.write(KEY, "w-0.1", False, b"d")
    first.write(KEY, "w-0.1", True, b"e")
    first.close()
    second.close()
    assert files(first) == {
        "w-0.1.out": b"a",
        "w-0.1.two.out": b"b",
        "w-0.1.app.err": b"c",
        "w-0.1.app.out": b"d",
        "w-0.1.err": b"e",
    }


def test_old_logs_are_pruned_by_size_across_restarts_but_live_ones_stay(tmp_path: Path) -> None:
    run_containers(open_logs(tmp_path), range(100, 120), b"x" * 50)
    logs = open_logs(tmp_path)
    logs.write(KEY, "live-0.1", False, b"x")
    kept = range(200, 200 + 2 * ENDED_LOGS_IN_LIMITS)
    run_containers(logs, kept, b"x" * 50)
    assert files(logs).keys() == {"live-0.1.out", *(f"w-{number}.1.out" for number in kept)}
    logs.close()


@pytest.mark.parametrize(("limit", "kept"), [(100, 3), (0, 700)])
def test_the_count_of_logs_and_their_index_are_bounded(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, limit: int, kept: int
) -> None:
    monkeypatch.setattr(logs_module, "MAX_ENDED_LOGS", 3)
    logs = open_logs(tmp_path, limit)
    run_containers(logs, range(700))
    assert len(files(logs)) == kept
    assert len((tmp_path / "run" / "logs.index").read_bytes().splitlines()) < 700
    assert open_logs(tmp_path, limit).read(ContainerKey("app", 699), False, 0, 9).data == b"x"


def test_a_file_that_replaced_ours_is_neither_served_nor_deleted(tmp_path: Path) -> None:
    logs = open_logs(tmp_path)
    run_containers(logs, range(1, 2))
    theirs = logs.folder / "w-1.1.out"
    theirs.unlink()
    theirs.write_bytes(b"theirs")
    assert logs.read(KEY, False, 0, 9).data == b""
    run_containers(logs, range(2, 50), b"x" * 50)
    assert theirs.read_bytes() == b"theirs" and "w-2.1.out" not in files(logs)


def test_a_torn_index_loses_only_its_last_line(tmp_path: Path) -> None:
    run_containers(open_logs(tmp_path), range(1, 2))
    with (tmp_path / "run" / "logs.index").open("ab") as index:
        index.write(b'["app", 2, [["/lo')
    assert open_logs(tmp_path).read(KEY, False, 0, 9).data == b"x"


@pytest.mark.parametrize("is_told", [True, False], ids=["by its manager", "by a new container"])
def test_a_deleted_folder_is_made_again_for_later_output(tmp_path: Path, is_told: bool) -> None:
    logs = open_logs(tmp_path)
    logs.write(KEY, "w-0.1", False, b"lost")
    shutil.rmtree(logs.folder)
    if is_told:
        logs.restore_folder()
    else:
        run_containers(logs, range(2, 3))
    logs.write(KEY, "w-0.1", False, b"kept")
    assert files(logs) == {"w-0.1.out": b"kept"} | ({} if is_told else {"w-2.1.out": b"x"})
    assert logs.read(KEY, False, 0, 99) == LogPiece(b"kept", 8)
    logs.close()
