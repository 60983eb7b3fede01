"""An abbreviation of a flag that a release accepted still means that flag, whatever flags have been added."""

import argparse
import json
import subprocess

import pytest

from autoscaler.cli.main import _parser
from tests.integration.upgrade.test_live_upgrade import RELEASES


def flags_by_command(parser):
    found = {parser.prog: {name: action.dest for action in parser._actions for name in action.option_strings}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= flags_by_command(command)
    return found


def meanings(abbreviation, flags):
    return [abbreviation] if abbreviation in flags else [flag for flag in flags if flag.startswith(abbreviation)]


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_abbreviations_keep_their_meaning(release):
    record = subprocess.check_output(["git", "show", f"{release}:tests/compatibility/released/commands.json"])
    released = {}
    for command, _, flag in (name.partition(" --") for name in json.loads(record)):
        if flag and " " not in flag:
            released.setdefault(command, ["--help"]).append(f"--{flag}")
    assert "--memory" in released["autoscaler run"]

    current = flags_by_command(_parser())
    changed = [
        f"{command} {short}"
        for command, flags in released.items()
        for flag in flags
        for short in (flag[:length] for length in range(3, len(flag)))
        if meanings(short, flags) == [flag]
        and [current[command][each] for each in meanings(short, current[command])] != [current[command][flag]]
    ]
    assert changed == []
