from itertools import combinations

from autoscaler.managers.cluster.driver import OutputAfterGap
from autoscaler.managers.kubernetes.output import unread

PIECES = [
    (b"2026-01-01T00:00:01.500000000Z ", b"same\n"),
    (b"2026-01-01T00:00:01.500000000Z ", b"same\n"),
    (b"2026-01-01T00:00:01.400000000Z ", b"\xff stamped out of order\n"),
    (b"2026-01-01T00:00:02.000000000Z ", b"2026-01-01T00:00:03Z has its own stamp, "),
    (b"", b"2026-01-01T00:00:04Z and comes in two parts\n"),
    (b"2026-01-01T00:00:02.100000000Z ", b"\n"),
    (b"2026-01-01T00:00:02.200000000Z ", b"unfinished"),
]


def log(count, first=0):
    return b"".join(stamp + text for stamp, text in PIECES[first:count])


def test_each_byte_is_read_once_whenever_the_reads_fall():
    for counts in combinations(range(len(PIECES) + 1), 3):
        read, cursor = b"", ""
        for count in (*counts, len(PIECES)):
            data, cursor = unread(log(count), cursor)
            read += data
        assert read == b"".join(text for _, text in PIECES), counts


def test_after_a_rotation_all_is_new():
    assert unread(log(7, first=5), unread(log(2), "").cursor).data == b"\nunfinished"


def test_only_a_log_that_no_longer_reaches_the_cursor_has_a_gap():
    cursor = unread(log(2), "").cursor
    assert [isinstance(unread(log(7, first), cursor), OutputAfterGap) for first in (0, 5)] == [False, True]


def test_the_kubelets_own_note_is_not_output():
    assert unread(b"unable to retrieve container logs for containerd://1", "") == (b"", "")
