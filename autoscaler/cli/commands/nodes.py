"""`autoscaler node`: lists a running service's nodes, and changes them if its manager owns them."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from autoscaler._util.text import escape_control_chars
from autoscaler.cli.flags import add_client_command
from autoscaler.cli.render.text import Commands, print_error, print_json
from autoscaler.model.errors import InvalidInput, quoted

if TYPE_CHECKING:
    from autoscaler.api.client import Client

_CONSTRAINT_PREFIX = "node.labels."
_STATE_COMMANDS = {
    "pause": ("paused", "keep a node's workers, but give it no new ones"),
    "resume": ("active", "put a paused or drained node back to work"),
    "drain": ("draining", "stop a node's workers, and give it no new ones"),
}


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("node", help="list, add, relabel, pause, drain or remove nodes")
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_client_command(actions, "list", "show the nodes", _list)

    add = add_client_command(actions, "add", "add a node", _add)
    add.add_argument("name", metavar="NAME")
    add.add_argument("--memory", metavar="SIZE", required=True, help="how much its workers may have in all")
    add.add_argument("--label", metavar="KEY=VALUE", action="append", default=[], help="may be repeated")

    label = add_client_command(actions, "label", "set or remove a node's labels", _label)
    label.add_argument("name", metavar="NAME")
    label.add_argument("labels", metavar="KEY=VALUE", nargs="*")
    label.add_argument("--remove", metavar="KEY", action="append", default=[], help="may be repeated")

    for name, (state, help) in _STATE_COMMANDS.items():
        change = add_client_command(actions, name, help, _set_state)
        change.add_argument("name", metavar="NAME")
        change.set_defaults(node_state=state)

    remove = add_client_command(actions, "remove", "take a node away, and end what runs on it", _remove)
    remove.add_argument("name", metavar="NAME")


def _list(client: Client, arguments: argparse.Namespace) -> None:
    from autoscaler.cli.render.status import node_lines

    status = client.status()
    if arguments.json:
        print_json(status.nodes)
    else:
        print(*node_lines(status.nodes, status), sep="\n")


def _add(client: Client, arguments: argparse.Namespace) -> None:
    client.add_node(arguments.name, arguments.memory, labels=_labels(arguments.label))
    _print_result(arguments, "added")


def _label(client: Client, arguments: argparse.Namespace) -> None:
    if not (arguments.labels or arguments.remove):
        raise InvalidInput("give labels to set, as KEY=VALUE, or to take away, as --remove KEY")
    labels, removed = _labels(arguments.labels), [_label_key(key) for key in arguments.remove]
    nodes = {node.id: node for node in client.status().nodes} if removed else {}
    client.edit_node(arguments.name, labels=labels, remove_labels=removed)
    if before := nodes.get(arguments.name):
        for key in removed:
            if key not in before.labels:
                print_error(f"note: {arguments.name} had no label {quoted(key)}")
    _print_result(arguments, "relabelled")


def _set_state(client: Client, arguments: argparse.Namespace) -> None:
    client.edit_node(arguments.name, state=arguments.node_state)
    _print_result(arguments, arguments.node_state)


def _remove(client: Client, arguments: argparse.Namespace) -> None:
    client.remove_node(arguments.name)
    _print_result(arguments, "removed")


def _labels(pairs: Iterable[str]) -> dict[str, str]:
    labels = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        # Reject typos such as `disk==ssd` and `a=1,b=2`: the wrong value would stop the workers that need the label.
        if not (key and equals) or value.startswith("="):
            raise InvalidInput(f"{quoted(pair)} is not a label; write it like disk=ssd")
        if re.search(r"[,\s][^,\s=]++=", value):
            raise InvalidInput(f"{quoted(pair)} holds several labels; give each as an argument of its own")
        labels[_label_key(key)] = value
    return labels


def _label_key(key: str) -> str:
    if key.startswith(_CONSTRAINT_PREFIX):
        raise InvalidInput(f"{quoted(key)} is how a constraint names a label; leave out {quoted(_CONSTRAINT_PREFIX)}")
    return key


def _print_result(arguments: argparse.Namespace, result: str) -> None:
    if arguments.json:
        print_json({"node": arguments.name, "result": result})
    else:
        print(escape_control_chars(f"{arguments.name}: {result}"))
