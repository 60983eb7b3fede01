import pytest

from autoscaler.managers.yarn.output import Tail, parse_tail, read_from


def test_output_that_looks_like_the_wrapping_is_kept():
    data = b"LogLength:1\nLogContents:\n\xff\nEnd of LogType:stdout\n"
    body = b"LogType:stdout\nLogLength:%d\nLogContents:\n%b\nEnd of LogType:stdout\n***\n" % (len(data), data)
    assert parse_tail(body, 1000) == Tail(data, len(data))


def test_a_page_that_is_no_log_is_an_error():
    with pytest.raises(OSError, match="holds no log"):
        parse_tail(b"<html>", 1000)


def test_a_file_that_grows_between_reads_is_read_once_and_whole():
    content, lengths = bytes(range(251)) * 4000, iter([100_000, 500_000, 600_000, 600_010, 600_010])

    def tail(size):
        length = next(lengths)
        return Tail(content[:length][-size:], length)

    assert read_from(5, 10**6, tail) == (content[5:600_000], "600000")
    assert read_from(600_000, 10**6, tail) == (content[600_000:600_010], "600010")
    assert read_from(600_010, 10**6, tail) == (b"", "600010")


def test_only_the_end_is_read_of_output_over_the_limit():
    assert read_from(0, 3, lambda size: Tail(b"abcdef"[-size:], 6)) == (b"def", "6")
