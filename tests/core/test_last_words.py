"""Which last words on stderr are a runtime's report that it ran out of memory."""

from __future__ import annotations

import pytest

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.core.policy.last_words import Runtime, RuntimeOom, find_oom
from autoscaler.model.errors import InvalidInput


def traceback(last_line: str) -> str:
    return f'Traceback (most recent call last):\n  File "job.py", line 3, in <module>\n    main()\n{last_line}\n'


def java(error: str) -> str:
    return f'Exception in thread "main" java.lang.{error}\n\tat Job.main(Job.java:1)\n'


def cpp(exception: str, what: str) -> str:
    return f"terminate called after throwing an instance of '{exception}'\n  what():  {what}\n"


PYTHON = traceback("MemoryError")
JVM = java("OutOfMemoryError: Java heap space")
NODE_FRAMES = (
    " 1: 0xb8d0a3 node::OOMErrorHandler(char const*, v8::OOMDetails const&) [node]\n"
    " 2: 0xf06250 v8::internal::V8::FatalProcessOutOfMemory(v8::internal::Isolate*, char const*) [node]\n"
    + "".join(f"{number:2}: 0x1118f7 v8::internal::Heap::CollectGarbage() [node]\n" for number in range(3, 30))
)
GO_FRAMES = (
    "\nruntime stack:\nruntime.throw({0x4b1aa5?, 0x0?})\n\t/go/src/runtime/panic.go:1229 +0x48\n"
    + "\ngoroutine 7 gp=0xc0 m=nil [chan receive]:\nmain.retry(...)\n\t/job.go:9\ncreated by main.main in goroutine 1\n"
    * 20
)
CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"

OOMS = [
    JVM,
    java("OutOfMemoryError: GC overhead limit exceeded"),
    java("OutOfMemoryError: Cannot reserve 1048576 bytes of direct buffer memory (allocated: 1, limit: 2)"),
    java("RuntimeException: stage 2") + "Caused by: java.lang.OutOfMemoryError: Java heap space\n\t... 3 more\n",
    '\nException: java.lang.OutOfMemoryError thrown from the UncaughtExceptionHandler in thread "main"\n',
    "Terminating due to java.lang.OutOfMemoryError: Java heap space\n",
    "FATAL ERROR: Reached heap limit Allocation failed - JavaScript heap out of memory\n"
    "----- Native stack trace -----\n\n" + NODE_FRAMES,
    NODE_FRAMES,
    "RangeError: Array buffer allocation failed\n    at new ArrayBuffer (<anonymous>)\n\nNode.js v20.19.0\n",
    PYTHON,
    "MemoryError",
    "ERROR:root:MemoryError\n",
    "2026-01-05 10:00:01.123 | ERROR    | job:main:3 - MemoryError\n",
    traceback("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7.45 GiB for an array with shape (9,)"),
    traceback("pyarrow.lib.ArrowMemoryError: malloc of size 1073741824 failed"),
    traceback("OSError: [Errno 12] Cannot allocate memory"),
    traceback("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000 bytes."),
    PYTHON + CAUSE + traceback("RuntimeError: cannot load the table"),
    PYTHON + CONTEXT + traceback("KeyError: 'x'") + CAUSE + traceback("JobError: bad state"),
    traceback("KeyError: 'x'") + CONTEXT + PYTHON,
    "  | ExceptionGroup: two (2 sub-exceptions)\n  +-+--- 1 ---\n    | MemoryError\n    +--- 2 ---\n    | KeyError\n",
    cpp("std::bad_alloc", "std::bad_alloc"),
    "libc++abi: terminating due to uncaught exception of type std::bad_alloc: std::bad_alloc\n",
    "memory allocation of 16777216 bytes failed\nnote: run with `RUST_BACKTRACE=1` to display a backtrace\n",
    "memory allocation of 160 bytes failed\nskipping backtrace printing to avoid potential recursion\n",
    "fatal error: runtime: out of memory\n" + GO_FRAMES,
    "Error: cannot allocate vector of size 1.5 Gb\nIn addition: Warning message:\nIn g() : w\nExecution halted\n",
    "Error in matrix(0, n, n) : \n  vector memory exhausted (limit reached?)\nCalls: f -> g\nExecution halted\n",
]
OTHER_FAILURES = [
    "",
    "out of memory is what this tool helps you to avoid\n",
    traceback("KeyError: 'MemoryError'"),
    traceback("ValueError: expected a MemoryError"),
    traceback("concurrent.futures.process.BrokenProcessPool: A process in the process pool was terminated abruptly"),
    # A full GPU
    traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
    traceback("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes"),
    traceback("jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8"),
    traceback("tensorflow.python.framework.errors_impl.ResourceExhaustedError: OOM when allocating tensor"),
    traceback("MemoryError: std::bad_alloc: out_of_memory: CUDA error at: cuda_memory_resource.hpp"),
    traceback("pycuda._driver.MemoryError: cuMemAlloc failed: out of memory"),
    cpp("thrust::system::detail::bad_alloc", "std::bad_alloc: cudaErrorMemoryAllocation: out of memory"),
    # A thread limit
    java("OutOfMemoryError: unable to create native thread: possibly out of memory or process/resource limits reached"),
    java("RuntimeException: java.lang.OutOfMemoryError") + "Caused by: java.lang.OutOfMemoryError: unable to create",
    traceback("RuntimeError: can't start new thread"),
    "runtime: program exceeds 10000-thread limit\nfatal error: thread exhaustion\n" + GO_FRAMES,
    "# There is insufficient memory for the Java Runtime Environment to continue.\n# Cannot create worker GC thread.\n",
    # An array that is too long
    java("OutOfMemoryError: Requested array size exceeds VM limit"),
    java("OutOfMemoryError: Required array length 2147483639 + 9 is too large"),
    "java.lang.OutOfMemoryError\n\tat java.io.ByteArrayOutputStream.hugeCapacity(ByteArrayOutputStream.java:123)\n",
    "FATAL ERROR: invalid array length Allocation failed - JavaScript heap out of memory\n" + NODE_FRAMES,
    cpp("std::bad_array_new_length", "std::bad_array_new_length"),
    traceback("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 6.94 EiB for an array with shape (9,)"),
    "memory allocation of 9223372036854775807 bytes failed\n",
    "Error: cannot allocate vector of size 7450580.6 Gb\nExecution halted\n",
    # Words of a program that carries on
    "WARNING: java.lang.OutOfMemoryError: Java heap space\n",
    "MemoryError: retrying with a smaller batch\n",
    "MemoryError\nusing the disk instead\n",
    "MemoryError\nswitching to chunks\n",
]
AFTERMATHS = [
    "run.sh: line 3:  4242 Aborted                 (core dumped) ./job\n",
    "step 2 failed\n",
    "ERROR: the job failed\ncleaning up\nexiting with 1\n",
    "make: *** [Makefile:2: all] Error 1\nmake: Leaving directory '/src'\n",
    "srun: error: node7: task 0: Exited with exit code 1\n",
    "exit status 2\n",
    traceback("subprocess.CalledProcessError: Command '['./job']' returned non-zero exit status 1."),
    traceback("concurrent.futures.process.BrokenProcessPool: A process in the process pool was terminated abruptly"),
    "INFO ShutdownHookManager: Shutdown hook called\nINFO ShutdownHookManager: Deleting directory /tmp/spark-1\n",
]
SEQUELS = [
    traceback("ValueError: no rows"),
    java("IllegalStateException: no rows"),
    "falling back to the disk\n",
    "bad input\n",
    "cp: cannot stat 'out': No such file or directory\n",
    "2026-01-05 10:00:01 ERROR the server hung up\n",
    "".join(f"wrote part {number}\n" for number in range(6)),
]


@pytest.mark.parametrize("words", OOMS)
def test_a_runtimes_report_is_an_oom_whatever_came_before_and_whatever_a_wrapper_adds(words):
    assert find_oom(words)
    assert find_oom(traceback("ValueError: earlier") + "retrying\n" + words)
    for aftermath in AFTERMATHS:
        assert find_oom(f"{words}\n{aftermath}"), aftermath


@pytest.mark.parametrize("words", OTHER_FAILURES)
def test_a_failure_that_more_memory_cannot_help_is_no_oom(words):
    assert find_oom(words) is None


@pytest.mark.parametrize("sequel", SEQUELS)
def test_a_program_that_carried_on_has_not_run_out(sequel):
    assert [words for words in OOMS if find_oom(f"{words}\n{sequel}")] == []


@pytest.mark.parametrize(
    "form",
    [
        "{}\r\n",
        "\x1b[1;35m{}\x1b[0m\n",
        "2026-01-05 10:00:01,123 - {}\n",
        "2026-01-05T10:00:01.123Z stderr F {}\n",
        "[rank0]: {}\n",
        "[10:00:01] [gpu-node-1] {}\n",
        "worker-1  | {}\n",
    ],
)
def test_colours_line_ends_and_log_prefixes_make_no_difference(form):
    def decorated(words: str) -> str:
        return "".join(map(form.format, words.splitlines()))

    assert [words for words in OOMS if not find_oom(decorated(words))] == []
    assert [words for words in OTHER_FAILURES if find_oom(decorated(words))] == []
    assert find_oom(decorated(PYTHON + traceback("ValueError: no rows"))) is None


def test_a_report_counts_after_a_long_unfinished_line_and_whatever_its_thread_is_called():
    assert find_oom("." * 1500 + JVM)
    assert find_oom(JVM.replace('"main"', '"retry-1"')) and find_oom(JVM.replace('"main"', '"cuda feeder"'))


def test_a_report_names_its_runtime_and_the_size_that_was_refused():
    go = "runtime: out of memory: cannot allocate 67108864-byte block (3 in use)\nfatal error: out of memory\n"
    assert find_oom(go) == RuntimeOom(Runtime.OTHER, 64)
    assert find_oom("Error: cannot allocate vector of size 1.5 Gb") == RuntimeOom(Runtime.OTHER, 1536)
    assert find_oom(JVM) == RuntimeOom(Runtime.JVM)


def test_a_profiles_patterns_replace_the_known_ones():
    patterns = ["^arena of \\d+ is full$", "CUDA out of memory"]
    assert find_oom("start\r\n\x1b[31marena of 12 is full\x1b[0m\r\nexit status 3\r\n", patterns)
    assert find_oom(traceback("torch.OutOfMemoryError: CUDA out of memory."), patterns)
    assert find_oom("arena of 12 is full\n" + traceback("ValueError: no rows"), patterns) is None
    assert find_oom(PYTHON, patterns) is None
    assert find_oom(PYTHON, []) is None


def test_a_pattern_that_would_never_finish_does_not_match_and_spares_the_others():
    text = "a" * 900 + "!\narena is full\n"
    assert find_oom(text, ["(a|aa)+$"]) is None
    assert find_oom(text, ["(a|aa)+$", "is full"])


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        ("(", "not a regular expression"),
        ("x*", "matches empty text"),
        ("((a{999}){999}){999}", "repeat counts"),
        ("(" * 12 + "a" + ")+" * 12, "repeat counts"),
        ("(" * 12 + "a" + "){1,2}" * 12, "repeat counts"),
        ("(?x)(a{99})#\n{99}", "the flag x"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, complaint):
    with pytest.raises(InvalidInput, match=f"oom_patterns.*{complaint}"):
        resolve({"etl": Profile(["work"], oom_patterns=[pattern])})
