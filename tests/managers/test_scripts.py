"""Which commands are seen to set a memory limit from their container's size."""

import os

import pytest

from autoscaler.managers.scripts import has_sized_limit


@pytest.mark.parametrize(
    ("script", "is_sized"),
    [
        ("exec java -Xmx$((AUTOSCALER_MEMORY_MB * 8 / 10))m Job", True),
        ('mb=$AUTOSCALER_MEMORY_MB; node --max-old-space-size="$mb" job.js', True),
        ("ulimit -v $((AUTOSCALER_MEMORY_MB * 1024))", True),
        ("size = int(environ['AUTOSCALER_MEMORY_MB']) << 20\nsetrlimit(RLIMIT_AS, (size, size))", True),
        ("echo $AUTOSCALER_MEMORY_MB; java -Xmx64m Job", False),
        ("print(environ['AUTOSCALER_MEMORY_MB']); setrlimit(RLIMIT_AS, (200 << 20, -1))", False),
        ("java -Xmx${HEAP}m Job", False),
    ],
)
def test_a_script_must_both_read_the_size_and_compute_a_limit(tmp_path, script, is_sized):
    (tmp_path / "job").write_text(script)
    for command in (["./job"], ["env", "sh", str(tmp_path / "job")], ["sh", "-c", "./job input"]):
        assert has_sized_limit(command, str(tmp_path)) is is_sized


def test_only_regular_files_are_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert not has_sized_limit(["missing", "pipe", ".", "", "x" * 5000], str(tmp_path))
