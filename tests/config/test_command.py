"""A command given as a string is split exactly as `shlex` splits it."""

import itertools
import shlex

import pytest

from autoscaler import InvalidInput, Profile
from autoscaler.config import parsers


def test_every_short_string_is_split_or_refused_as_by_shlex():
    for length in range(6):
        for characters in itertools.product("a \n'\"\\", repeat=length):
            line = "x " + "".join(characters)
            try:
                expected = tuple(shlex.split(line))
            except ValueError:
                with pytest.raises(InvalidInput, match="cannot be split into arguments"):
                    parsers.command(line)
            else:
                assert parsers.command(line) == expected, line


def test_other_characters_are_plain_text():
    assert Profile('a\u00a0b #c\t$d "\\$e"\r\né').command == ("a\u00a0b", "#c", "$d", "\\$e", "é")
