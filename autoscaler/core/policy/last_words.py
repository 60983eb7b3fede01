"""Tells from the end of a failed program's stderr whether its runtime ran out of memory.

The last report of an OOM counts if nothing after it shows that the program carried on, or failed for another reason.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from autoscaler.config.patterns import last_match_end


class Runtime(StrEnum):
    JVM = "jvm"
    NODE = "node"
    OTHER = "other"
    """One whose only limit is the operating system's, or one that the profile's own patterns describe."""


class RuntimeOom(NamedTuple):
    """A runtime's report that it ran out of memory."""

    runtime: Runtime
    requested_mb: int = 0
    """The size of the allocation that failed, if the report gives it."""


_LINE_CHARS = 1000
_ADDRESS_SPACE_BYTES = 2**47
# How many unrecognised lines may follow a report. A wrapper adds a few, and a program that carries on adds more.
_LINES_AFTER_LOGGED = 2
_LINES_AFTER_FATAL = 5

# The expressions stay text until they are used, so that a pool with no failure never compiles them.
_ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\([A-Z])"
_LOG_PREFIX = r"""(?x) ^(?: \ ? (?:
      \[ [^\]]{0,80} \] :? | \( [^)]{0,80} pid= [^)]{0,80} \)
    | \d [\d:.,/TZ+-]{4,40}
    | [A-Z][a-z]{2} \ +\d\d? (?=\ \d\d:)
    | (?: TRACE | DEBUG | INFO ) \b (?: :[\w.]*: | :?\ * ) | (?: ERROR | SEVERE | CRITICAL ) \b (?: :[\w.]*: | : )?
    | (?: stderr \ [FP] | - | \d+: ) (?! \S )
    | (?: [\w.-]{1,40} \ * )? \|
))+ \ ?"""

_REPORTS = {
    Runtime.JVM: r"""(?x)
          java\.lang\.OutOfMemoryError (?: \W*$ | \ thrown\ from\ the\ UncaughtExceptionHandler | :\ (?:
              Java\ heap\ space | GC\ overhead\ limit | Metaspace | Compressed\ class\ space | PermGen | Map\ failed
            | Direct\ buffer\ memory | Cannot\ reserve\ \d+\ bytes | Unable\ to\ allocate\ \d+\ bytes
            | Failed\ to\ allocate | C\ heap\ space | Garbage-collected\ heap\ size\ exceeded ))
        | OutOfDirectMemoryError: | os::commit_memory\(.*errno=12 | insufficient\ memory\ for\ the\ Java\ Runtime
        | Could\ not\ reserve\ enough\ space\ for\ .*object\ heap
        """,
    Runtime.NODE: r"""(?x)
          JavaScript\ heap\ out\ of\ memory | Allocation\ failed\ -\ process\ out\ of\ memory
        | Fatal\ (?: process | JavaScript | javascript )\ (?: out\ of\ memory | OOM )
        | ERR_WORKER_OUT_OF_MEMORY | RangeError:\ Array\ buffer\ allocation\ failed
        """,
    Runtime.OTHER: r"""(?x)
        # Python, numpy, Arrow and PyTorch on the CPU
          (?: ^ | [:>|-]\ ) \s* (?: \w+\. )* (?: _ArrayMemory | ArrowMemory | Memory )Error (?: $ | : | \( )
        | \[Errno\ 12\]\ Cannot\ allocate\ memory | DefaultCPUAllocator:\ (?: can't\ allocate | not\ enough )\ memory
        | Unable\ to\ allocate\ [\d.]+\ \w+\ for\ an\ array | C\ error:\ out\ of\ memory
        # C++
        | (?: std:: | St9 )bad_alloc (?: \W*$ | : )
        # Rust
        | memory\ allocation\ of\ \d+\ bytes\ failed | kind:\ (?: AllocError | OutOfMemory )\b
        # Go
        | fatal\ error:\ (?: runtime:\ )? (?: out\ of | cannot\ allocate | failed\ to\ reserve\ .* )\ memory
        # R
        | cannot\ allocate\ (?: vector | memory\ block )\ of\ size | could\ not\ allocate\ memory\ \(\d+
        | (?: vector | cons )\ memory\ (?: exhausted | limit\ of ) | memory\ exhausted\ \(limit\ reached
        """,
}
# Node's stack trace can be longer than the text that a manager keeps, and is then all there is to judge by.
_NODE_OOM_FRAME = r"0x[0-9a-f]+ (?:node::OOMErrorHandler|v8::internal::(?:V8|Heap)::FatalProcessOutOfMemory)"
_FATAL = r'Exception in thread "main"|(?i:fatal)|terminat(?:e called|ing)|what\(\):|memory allocation of'
_BEYOND_HELP = r"""(?x)
      (?i: \b(?:py)?cuda | \bcupy | \b(?: gpu | vram | hip | rocm | rmm | mps )(?![\w-]) | device\ memory | on\ device )
    | hipError | thrust:: | RESOURCE_EXHAUSTED
    | (?i: invalid\ (?: array | string | table )\ (?: length | size ) ) | \.hugeCapacity\( | Cannot\ create\ .*thread
    """
_REQUESTED_SIZE = r"(?:allocat(?:e|ion of)|reserve|of size) (\d{1,30}(?:\.\d*)?)[ -]?(?:byte|([KMGTPE])i?[Bb])"

_STACK_LINE = r"""(?x)
      ^(?: \t | \ {2} | \s*at\ | \s*File\ " | \s*\.\.\. | \s*\d*:?\ *0x | \#\ | \#\d | \W*$ | \S+\(.*\)$ )
    | ^(?: Traceback\ \( | Caused\ by: | Suppressed: | goroutine\ \d | runtime\ stack: | created\ by\ | Calls:\  )
    | ^(?: note: | stack\ backtrace: | Node\.js\ v | \w+\ +0x[0-9a-f]+$ | [-=<\ ]{4,}.*(?i: trace ) )
    """
_CHAINED = r"The above exception was the direct cause|During handling of the above exception|^Exception ignored "
_CARRIED_ON = r"""(?xi) \b(?:
      retry | retrying | trying\ again | continuing | continued | carry(?:ing)?\ on | carried\ on | going\ on | resuming
    | recover(?:ed|ing) | fall(?:ing|s)?\ ?back | fell\ back | ignor(?:ed|ing) | skipp(?:ed|ing)(?!\ backtrace)
    | handled | survived | proceeding | moving\ on | switching\ to | still\ running
    | (?<!try\ ) (?<!consider\ ) using\ (?: (?: a\ )? smaller | .{1,40}\ instead )
)\b"""
_WARNING = r"(?i)^\W*warn(?:ing)?\b(?!.*commit_memory)"
# What wrappers, parent processes and shutdown hooks say about a failure, without giving a cause of their own.
_AFTERMATH = r"""(?xi)
      \b exit(?:ed|ing)? \b .{0,30} \d | \b (?: exit | return ) \ ?(?: code | status | value ) | non-?zero
    | \b (?: status | code | rc ) [\ =:]+ \d{1,3} \W*$ | \*\*\*\ .*\ (?: Error\ \d | Abort )
    | \b abort(?:ed|ing)? \b (?: \W*$ | \ +\S*\ {2} | \ trap ) | core\ dumped | SIGABRT | signal:?\ 6
    | BrokenProcessPool | TerminatedWorkerError | WorkerLostError | leaked\ \w+\ objects | Leaving\ directory
    | ^npm\ (?: err | error ) | ELIFECYCLE | Command\ failed | Execution\ halted | In\ addition:\ Warning
    | shut(?:ting)?\ ?down | clean(?:ing|ed)?\ ?up | (?: deleting | removing )\ (?: dir | temp ) | giving\ up
    | \d(?:user|elapsed) | pagefaults | ^(?: real | user | sys ) \s+ \d
    """
_ANOTHER_ERROR = r"""(?x)
      \w(?: Error | Exception ) \b | KeyboardInterrupt | Segmentation\ fault | (?i: \bfail(?:ed|ure) (?: \ to\  | : ) )
    | \b(?: ERROR | FATAL | Error\ in | (?i: error | fatal | exception )\ ?: ) (?! .*\bfailed\W*$ )
    | (?i: \b(?: panic(?:ked)? | invalid | bad | cannot | can't | could\ not | unable | no\ such | not\ found | missing
        | denied | refused | usage | unknown | unexpected | timed\ out | corrupt(?:ed)? | malformed | assertion
        | mismatch | no\ space | does\ not | unrelated | wrong )\b )
    """


def find_oom(stderr_tail: str, patterns: Sequence[str] | None = None) -> RuntimeOom | None:
    """Returns the OOM that a failed program's last words report, if they do.

    `patterns` is a profile's `oom_patterns`, and None stands for the known runtimes.
    """
    if not stderr_tail or (patterns is not None and not patterns):
        return None
    lines = [_shortened(line.rstrip()) for line in re.sub(_ESCAPE_SEQUENCE, "", stderr_tail).splitlines()]
    if patterns is None:
        return _known_oom(lines)
    text = "\n".join(lines)
    end = last_match_end(patterns, text)
    if end is None or not _is_final(text[end - 1 :].split("\n")[1:], _LINES_AFTER_FATAL):
        return None
    return RuntimeOom(Runtime.OTHER)


def is_beyond_help(report: str) -> bool:
    """Whether a report of an OOM names what a larger container cannot give, such as a GPU's memory."""
    return bool(re.search(_BEYOND_HELP, report))


def _known_oom(lines: list[str]) -> RuntimeOom | None:
    for position in reversed(range(len(lines))):
        line = _without_prefix(lines[position])
        for runtime, report in _REPORTS.items():
            if re.search(report, line):
                return _judge_report(runtime, lines, position)
        if "java.lang.OutOfMemoryError: " in line:
            return None  # It names another limit, and any earlier line only repeats it.
    frames = [position for position, line in enumerate(lines) if re.search(_NODE_OOM_FRAME, line)]
    return RuntimeOom(Runtime.NODE) if frames and _is_final(lines[frames[-1] + 1 :], _LINES_AFTER_LOGGED) else None


def _judge_report(runtime: Runtime, lines: list[str], position: int) -> RuntimeOom | None:
    line, later = _without_prefix(lines[position]), lines[position + 1 :]
    # Only the next line tells a real OOM from Java 8's array that is too long, or from a JVM that can start no thread.
    detail = later[0] if later and line.endswith(("OutOfMemoryError", "Environment to continue.")) else ""
    words = re.sub(r'in thread "[^"]*"', "", line)
    if is_beyond_help(words + detail) or re.search(_CARRIED_ON, words):
        return None
    is_fatal = re.search(_FATAL, line)
    if re.search(_WARNING, line) or not _is_final(later, _LINES_AFTER_FATAL if is_fatal else _LINES_AFTER_LOGGED):
        return None
    # Go gives the size on the line before.
    earlier = lines[position - 1] if position and "runtime: out of memory" in lines[position - 1] else ""
    requested = _requested_bytes(earlier + line)
    return RuntimeOom(runtime, int(requested / 2**20)) if requested <= _ADDRESS_SPACE_BYTES else None


def _is_final(later: list[str], allowed: int) -> bool:
    """Whether the lines after a report are only its stack trace, the exceptions that it led to, and its aftermath."""
    is_chained = False
    for whole in later:
        line = _without_prefix(whole)
        if re.search(_CHAINED, line):
            is_chained = True
        elif whole.startswith((" ", "\t")) or re.search(_STACK_LINE, line):
            continue
        elif is_chained:
            is_chained = False
        elif re.search(_CARRIED_ON, line):
            return False
        elif not re.search(_AFTERMATH, line):
            allowed -= 1
            if allowed < 0 or re.search(_ANOTHER_ERROR, whole):
                return False
    return True


def _shortened(line: str) -> str:
    """Keeps both ends of a long line, since a report may follow a progress display that has no newline."""
    return line if len(line) <= _LINE_CHARS else f"{line[: _LINE_CHARS // 2]} {line[-_LINE_CHARS // 2 :]}"


def _without_prefix(line: str) -> str:
    return re.sub(_LOG_PREFIX, "", line)


def _requested_bytes(text: str) -> float:
    found = re.search(_REQUESTED_SIZE, text)
    if not found:
        return 0
    return float(found[1]) * 1024.0 ** (1 + "KMGTPE".index(found[2]) if found[2] else 0)
