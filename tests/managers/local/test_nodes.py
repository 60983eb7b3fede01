import socket
from dataclasses import replace
from pathlib import Path

import pytest

from autoscaler.config.manager import LocalSettings
from autoscaler.managers.local.nodes import FILE_NAME, NodeStore, with_defaults
from autoscaler.model.errors import AutoscalerError
from autoscaler.model.protocol import Node
from autoscaler.plugins.settings import read_manager

A, B = Node("a", 100, {"disk": "ssd", "rack": "1"}), Node("b", 200)


def test_settings_give_the_attributes_or_leave_the_defaults() -> None:
    tables = [{"name": "a", "memory": 1}, {"name": "b", "memory": 1, "hostname": "h", "role": "r", "ip": "192.0.2.1"}]
    settings = read_manager({"nodes": tables}).backend
    assert isinstance(settings, LocalSettings)
    attributes = [(node.hostname, node.role, node.ip) for node in map(with_defaults, settings.nodes)]
    assert attributes == [(socket.gethostname(), "worker", "127.0.0.1"), ("h", "r", "192.0.2.1")]


def test_changes_survive_a_restart(tmp_path: Path) -> None:
    store = NodeStore(tmp_path, [A, B])
    paused, added = replace(A, state="paused", labels={"disk": "hdd"}), Node("c", 300)
    for node in (paused, Node("b", gone=True), added, Node("d", 1), Node("d", gone=True)):
        store.put(node)
    assert list(NodeStore(tmp_path, [A, B])) == list(store) == [paused, added]


def test_edited_settings_win_only_where_they_were_edited(tmp_path: Path) -> None:
    NodeStore(tmp_path, [A]).put(replace(A, state="paused", labels={"disk": "hdd"}))
    edited = replace(A, memory_mb=500, labels={"disk": "nvme", "rack": "1"})
    for _ in range(2):
        assert list(NodeStore(tmp_path, [edited])) == [Node("a", 500, {"disk": "nvme"}, state="paused")]


def test_a_node_dropped_from_the_settings_takes_its_changes_with_it(tmp_path: Path) -> None:
    NodeStore(tmp_path, [A, B]).put(replace(A, state="paused"))
    assert list(NodeStore(tmp_path, [B])) == [B]
    assert list(NodeStore(tmp_path, [A, B])) == [A, B]


def test_a_change_that_cannot_be_kept_is_not_made(tmp_path: Path) -> None:
    store = NodeStore(tmp_path / "missing", [A])
    with pytest.raises(AutoscalerError, match="was not changed"):
        store.put(B)
    assert list(store) == [A]


@pytest.mark.parametrize("text", ["", "7", "[[null, {}]]", '[[null, {"id": "a", "state": "asleep"}]]'])
def test_a_damaged_file_is_named(tmp_path: Path, text: str) -> None:
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(AutoscalerError, match=FILE_NAME):
        NodeStore(tmp_path, [A])
