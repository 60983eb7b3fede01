"""A commit never goes only to a file that has been deleted."""

import shutil
from contextlib import closing

import pytest

from autoscaler.controller.store.sqlite import open_store
from autoscaler.model.errors import AutoscalerError, Reason

DAMAGE = {
    "folder deleted": shutil.rmtree,
    "folder renamed": lambda folder: folder.rename(folder.with_name("moved")),
    **{
        name: lambda folder, name=name: (folder / name).unlink()
        for name in ("state.db", "state.db-wal", "state.db-shm")
    },
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_commit_is_at_the_path_when_it_returns(tmp_path, damage):
    with closing(open_store(tmp_path / "state", "etl")) as store:
        store.begin_epoch("first")
        for _ in range(2):
            shutil.rmtree(tmp_path / "moved", ignore_errors=True)
            DAMAGE[damage](tmp_path / "state")
            store.begin_epoch("later")
            assert store.restore_files() and not store.restore_files()
        shutil.copytree(tmp_path / "state", tmp_path / "after a crash")
    with closing(open_store(tmp_path / "after a crash", "etl")) as store:
        assert store.begin_epoch("later") == ("first", 4)


def test_another_database_at_the_path_is_not_overwritten(tmp_path):
    with closing(open_store(tmp_path, "etl")) as store:
        (tmp_path / "state.db").unlink()
        (tmp_path / "state.db").write_text("a backup")
        with pytest.raises(AutoscalerError) as error:
            store.begin_epoch("first")
    assert (error.value.reason, (tmp_path / "state.db").read_text()) == (Reason.STATE_IN_USE, "a backup")
