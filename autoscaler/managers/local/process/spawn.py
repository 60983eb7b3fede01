"""Starts a container's main process, so that the command runs inside its cgroup from its first instruction."""

from __future__ import annotations

import errno
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from autoscaler.managers.local import trampoline
from autoscaler.model.errors import quoted

_SHELL = "/bin/sh"
_TRAMPOLINE = (sys.executable, "-I", "-S", trampoline.__file__)
_NO_INTERPRETER = "its interpreter was not found; check its #! line"
# A shell sets these variables for itself, but the launch script can restore them.
_RESTORED = ("PWD", "OLDPWD", "SHLVL", "PS1", "PS2", "PS4")
# Names of variables that a shell would drop, overwrite or act on.
_UNSAFE_NAME = re.compile(
    r"(?![A-Za-z_]\w*\Z)|BASH|(IFS|OPTIND|OPTERR|OPTARG|PPID|LINENO|S?RANDOM|SECONDS|SHELLOPTS)\Z", re.ASCII
)
_SHORTAGES = {
    errno.EMFILE: "a file descriptor: the manager is at its limit (ulimit -n)",
    errno.ENFILE: "a file descriptor: the system has none left",
    errno.EAGAIN: "a process id: the limit on processes has been reached",
    errno.ENOMEM: "the system to have memory for a new process",
    errno.ENOSPC: "the system to have room for another cgroup",
}
_SIGNALS = sorted(signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ})  # Popen restores these two.


class CannotStart(Exception):
    """The container cannot start, and retrying later will not help."""


class ResourceExhausted(Exception):
    """The machine is temporarily short of a resource. The message completes the phrase "waiting for"."""


def start_error(error: OSError | ValueError, command: list[str]) -> CannotStart | ResourceExhausted:
    """Classifies an error from a launch as temporary or permanent."""
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return ResourceExhausted(_SHORTAGES[error.errno])
    return _cannot_run(command, str(getattr(error, "strerror", None) or error))


def launcher_failure(command: list[str], code: int, stderr: str) -> str:
    """Returns why the command never ran, if the exit came from the launch shell or the trampoline; otherwise ""."""
    if code not in (126, 127) or not stderr.startswith(f"{trampoline.NAME}: "):
        return ""
    cause = stderr.strip().rpartition(": ")[2]
    if "not found" in cause or os.strerror(errno.ENOENT) in cause:
        cause = _NO_INTERPRETER
    return str(_cannot_run(command, cause))


def reset_inherited_signals() -> None:
    """Makes sure that children start with no signal ignored or blocked.

    Both states are inherited across exec. A handler is not, so ignored signals get a handler that does nothing.
    """
    for number in _SIGNALS:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


@cache
def can_unshare_memory() -> bool:
    """Whether the system lets a command have its own /dev/shm. Only a trial can tell, given seccomp and AppArmor."""
    if sys.platform != "linux":
        return False
    arguments = [*_TRAMPOLINE, "", _SHELL, "sh", "-c", ":"]
    environment = _trampoline_environment({}, unshare_memory=True)
    try:
        trial = subprocess.run(arguments, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except (FileNotFoundError, PermissionError):  # This interpreter can no longer be started.
        return False
    return trial.returncode == 0


def spawn(
    command: list[str],
    environment: Mapping[str, str],
    cwd: str,
    output: tuple[int, int],
    join_file: str | None,
    *,
    unshare_memory: bool = False,
) -> subprocess.Popen[bytes]:
    """Starts the command in a new session. With `join_file`, a shell or the trampoline first joins that cgroup."""
    if cwd and not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
        raise _cannot_run(command, f"the working directory {quoted(cwd, 200)} is missing or cannot be entered")
    if any(not name or "=" in name for name in environment):
        raise _cannot_run(command, 'the name of an environment variable is empty or contains "="')
    program = _find_program(command, environment, cwd)
    arguments, executable = command, program
    if join_file or unshare_memory:
        if (
            join_file
            and not unshare_memory
            and _can_exec_through_shell(command, environment, os.path.join(cwd, program))
        ):
            arguments = [_SHELL, "-c", _script(environment), trampoline.NAME, join_file, *command]
        else:
            arguments = [*_TRAMPOLINE, join_file or "", program, *command]
            environment = _trampoline_environment(environment, unshare_memory)
        executable = arguments[0]
    try:
        return subprocess.Popen(
            arguments,
            executable=executable,
            env=environment,
            cwd=cwd or None,
            stdin=subprocess.DEVNULL,
            stdout=output[0],
            stderr=output[1],
            start_new_session=True,
        )
    except FileNotFoundError:
        raise _cannot_run(command, _NO_INTERPRETER) from None


def _cannot_run(command: list[str], cause: str) -> CannotStart:
    return CannotStart(f"cannot run {quoted(command[0] if command else '', 200)}: {cause}")


def _find_program(command: list[str], environment: Mapping[str, str], cwd: str) -> str:
    """Returns the program's path as seen from the working directory, or raises CannotStart."""
    name = command[0] if command else ""
    folders = [""] if "/" in name else [f or "." for f in environment.get("PATH", os.defpath).split(os.pathsep)]
    cause = "no such file" if "/" in name else "not found on the PATH"
    for folder in folders if name else ():
        program = os.path.join(folder, name)
        path = os.path.join(cwd, program)
        if os.access(path, os.F_OK):
            if os.access(path, os.X_OK) and os.path.isfile(path):
                return program
            cause = "not an executable file"
    raise _cannot_run(command, cause)


def _can_exec_through_shell(command: list[str], environment: Mapping[str, str], path: str) -> bool:
    """Whether a shell's `exec`, which is ten times faster than the trampoline, would run the command unaltered."""
    if command[0].startswith("-") or "PATH" not in environment or any(map(_UNSAFE_NAME.match, environment)):
        return False
    # A shell would take a file of any other format for a shell script.
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(4).startswith((b"\x7fELF", b"#!"))
    return False


def _script(environment: Mapping[str, str]) -> str:
    restore = "".join(
        f"export {name}={shlex.quote(environment[name])}; " if name in environment else f"unset {name}; "
        for name in _RESTORED
    )
    return f'echo 0 >"$1" || exit {trampoline.CANNOT_RUN}; shift; {restore}exec "$@"'


def _trampoline_environment(environment: Mapping[str, str], unshare_memory: bool) -> dict[str, str]:
    """Packs the command's variables under numbered names, which the trampoline unpacks."""
    # The interpreter may need the manager's library path to start at all.
    own = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    if unshare_memory:
        own[trampoline.UNSHARE_MEMORY] = "1"
    return own | {f"{trampoline.PREFIX}{n}": "=".join(entry) for n, entry in enumerate(environment.items())}
