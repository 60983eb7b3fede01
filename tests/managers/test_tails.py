import pytest

from autoscaler.managers.tails import TAIL_BYTES, OutputTail, last_words

LOG = b"12:00:00 INFO read another record\n" * 1000
TERMINATING = b"Terminating due to java.lang.OutOfMemoryError: Java heap space\n"
ABORTING = b"Aborting due to java.lang.OutOfMemoryError: Java heap space\n"
GOROUTINE = b"""
goroutine 7 gp=0xc000009860 m=nil [sleep]:
runtime.(*mcache).allocLarge(0x429980?, 0x4000000, 0x1)
\t/usr/local/go/src/runtime/mcache.go:259 +0x18d fp=0xc000040f40 sp=0xc000040f20 pc=0x47784e
...12 frames elided...
created by main.main in goroutine 1
\t/src/main.go:9 +0x105
"""
DEATHS = {
    "go": (b"fatal error: out of memory\n", b"\nruntime stack:" + GOROUTINE * 300 + b"rax    0x0\n" * 200),
    "jvm": (b"java.lang.OutOfMemoryError: Java heap space\n", b"\tat Big.fill(Big.java:4)\r\n" * 1024),
    "node": (
        b"FATAL ERROR: Reached heap limit Allocation failed - JavaScript heap out of memory\n",
        b"".join(b"%2d: 0xb78db3 v8::internal::%s [node]\n" % (each, b"T" * 10 * each) for each in range(1, 120)),
    ),
}


def tail_of(output, piece_bytes=65536):
    tail = OutputTail()
    for start in range(0, len(output), piece_bytes):
        tail.add(output[start : start + piece_bytes])
    return tail


@pytest.mark.parametrize("piece_bytes", [13, 4096, 1 << 20])
@pytest.mark.parametrize("runtime", DEATHS)
def test_the_reason_outlasts_a_long_stack_trace(runtime, piece_bytes):
    reason, trace = DEATHS[runtime]
    kept = bytes(tail_of(LOG + reason + trace + b"make: *** Error 2\n", piece_bytes))
    assert len(kept) == TAIL_BYTES
    assert b"another record\n" + reason in kept
    assert kept.endswith(trace[-20:] + b"make: *** Error 2\n")
    assert kept.count(b"\t...\n") == 1


@pytest.mark.parametrize("piece_bytes", [13, 4096, 1 << 20])
def test_other_output_is_kept_as_it_ended(piece_bytes):
    output = b"".join(DEATHS["jvm"]) + LOG + b'Traceback:\n  File "a.py", line 1\nKeyError: 1'
    assert bytes(tail_of(output, piece_bytes)) == output[-TAIL_BYTES:]


def test_a_trace_that_fits_is_kept_whole():
    output = b"Error\n" + b"\tat Big.fill(Big.java:4)\n" * 70
    assert bytes(tail_of(output)) == output


@pytest.mark.parametrize(
    ("stdout", "added"),
    [
        (b"50%" + TERMINATING, TERMINATING),
        (ABORTING + b"#\n# A fatal error has been detected\n#\n\n", ABORTING),
        (TERMINATING + b"next step\n", b""),
        (b"MemoryError\n", b""),
    ],
)
def test_only_a_jvms_own_last_line_is_taken_from_stdout(stdout, added):
    assert last_words(tail_of(b"warning\n"), tail_of(LOG + stdout)) == b"warning\n" + added


def test_a_jvms_report_of_a_thread_limit_on_stdout_is_left_out():
    def words(detail: bytes) -> bytes:
        stdout = OutputTail()
        stdout.add(b"#\n# There is insufficient memory for the Java Runtime Environment to continue.\n# %s\n" % detail)
        return last_words(OutputTail(), stdout)

    assert b"insufficient memory" in words(b"Native memory allocation (mmap) failed to map 65536 bytes.")
    assert words(b"Cannot create worker GC thread. Out of system resources.") == b""
