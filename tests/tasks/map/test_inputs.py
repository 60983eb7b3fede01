import os

import pytest

from autoscaler import InvalidInput
from autoscaler.model.limits import MAX_INPUT_BYTES
from autoscaler.tasks.map import inputs
from autoscaler.tasks.map.template import Template


def read(tmp_path, content, nul_separated=False):
    (tmp_path / "inputs").write_bytes(content)
    with (tmp_path / "inputs").open("rb") as file:
        found = inputs.from_descriptor(file.fileno(), "inputs", nul_separated=nul_separated)
        values = list(found.values)
    assert found.total == len(values)
    return values


@pytest.mark.parametrize("read_bytes", [1, 1024])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["\ufeff a b\n-é\n", "\ufeff a b\r\n\r\n \t\r\n-é", "\ufeff\r a b\r-é\r\r"])
def test_lines_read_the_same_however_they_were_saved(tmp_path, monkeypatch, text, encoding, read_bytes):
    monkeypatch.setattr(inputs, "_READ_BYTES", read_bytes)
    assert read(tmp_path, text.encode(encoding)) == [b" a b", "-é".encode()]


def test_other_bytes_pass_unchanged(tmp_path):
    assert read(tmp_path, b"caf\xe9\n\xed\xa0\x80\n\xff\xfe\n\xc3") == [
        b"caf\xe9",
        b"\xed\xa0\x80",
        b"\xff\xfe",
        b"\xc3",
    ]
    assert read(tmp_path, b"\xff\xfea\r\n\0\0b\0", nul_separated=True) == [b"\xff\xfea\r\n", b"", b"b"]
    assert read(tmp_path, b"x" * MAX_INPUT_BYTES) == [b"x" * MAX_INPUT_BYTES]
    assert read(tmp_path, b"") == []


@pytest.mark.parametrize("later", [b"", b"one\n", b"1\n2\n3\n4\n"])
def test_a_file_that_is_rewritten_during_the_job_is_refused(tmp_path, later):
    (tmp_path / "inputs").write_bytes(b"one\ntwo\n")
    with (tmp_path / "inputs").open("rb") as file:
        found = inputs.from_descriptor(file.fileno(), "inputs", nul_separated=False)
        (tmp_path / "inputs").write_bytes(later)
        with pytest.raises(InvalidInput, match="inputs: was changed"):
            list(found.values)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"a\nb\0c\0", "input 2 holds a NUL byte.*-0"),
        (b"a\n" + b"x" * (MAX_INPUT_BYTES + 1) + b"\n", "input 2 is longer than the limit"),
        (b" " * 4 * MAX_INPUT_BYTES + b"\na\n", "input 1 is longer than the limit"),
        (b"\xff\xfea", "begins like UTF-16"),
        (b"1\n2\n3\n4\n", "more than the limit of 3 inputs"),
    ],
    ids=["NUL", "long", "long and blank", "UTF-16", "many"],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, content, complaint):
    monkeypatch.setattr(inputs, "MAX_INPUTS", 3)
    with pytest.raises(InvalidInput, match=f"^inputs: .*{complaint}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("arguments", "value", "expected"),
    [
        (
            ["{}", "{.}", "{/}", "{/.}", "n{#}"],
            "a.d/b.tar.gz",
            ["a.d/b.tar.gz", "a.d/b.tar", "b.tar.gz", "b.tar", "n7"],
        ),
        (["{.}", "{/}"], "a.d/.rc", ["a.d/.rc", ".rc"]),
        (["{/}"], "a/b/", ["b"]),
        (["x", "{memory_mb}", "-Xmx{heap_mb}m", "{y}"], "", ["x", "100", "-Xmx80m", "{y}", ""]),
        (["x", "<{}>"], "{} {#} {memory_mb} \\1 \udcff", ["x", "<{} {#} {memory_mb} \\1 \udcff>"]),
    ],
)
def test_placeholders_are_filled_in_one_pass(arguments, value, expected):
    command = Template(arguments, heap_fraction=0.8).expand(os.fsencode(value), 7, 100)
    assert os.fsdecode(command).split("\0") == expected
