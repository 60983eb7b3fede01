from __future__ import annotations

import os
import pwd
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from autoscaler.config.manager import LocalSettings
from autoscaler.model.errors import AutoscalerError, Reason
from tests.managers.local.harness import Manager


@pytest.fixture(params=["cgroup", "watch", "portable"])
def mode(request: pytest.FixtureRequest) -> str:
    if request.param == "watch" and sys.platform != "linux":
        pytest.skip("only Linux adopts orphans")
    return str(request.param)


@pytest.fixture
def start(mode: str, tmp_path: Path) -> Iterator[Callable[..., Manager]]:
    """Returns a function that starts a manager. By default, all of a test's managers use the same folder."""
    with ExitStack() as managers:

        def start(run_dir: Path = tmp_path / "run", user: int | None = None, **settings: Any) -> Manager:
            run_dir.mkdir(exist_ok=True)
            settings.setdefault("memory_mb", 100_000)
            settings.setdefault("memory_enforcement", "cgroup" if mode == "cgroup" else "watch")
            try:
                manager = Manager(LocalSettings(**settings), run_dir, mode == "portable", user)
            except AutoscalerError as error:
                no_cgroup = mode == "cgroup" and error.reason == Reason.UNSUPPORTED
                if no_cgroup and os.environ.get("CI") != "true":
                    pytest.skip(str(error))
                raise
            managers.callback(manager.close)
            return manager

        yield start


@pytest.fixture
def manager(start: Callable[..., Manager]) -> Manager:
    return start()


@pytest.fixture
def start_unprivileged(start: Callable[..., Manager]) -> Iterator[Callable[..., Manager]]:
    """Like `start`, but never as root. Use shell commands as workers, since that user may not reach this Python."""
    user = pwd.getpwnam("nobody").pw_uid if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as managers:
        if user is not None:
            os.chown(folder, user, -1)

        def start_unprivileged(**settings: Any) -> Manager:
            manager = start(Path(folder), user, **settings)
            managers.callback(manager.close)
            return manager

        yield start_unprivileged
