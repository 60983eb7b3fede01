"""Runs the commands of `autoscaler map` in a worker, and forwards their output to the driver."""

from __future__ import annotations

import errno
import os
import resource
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from autoscaler._util.temporary import FOLDER_PER_TASK
from autoscaler.tasks.wire import COMMAND_EXIT, FORWARD_SIGTERM, Kind
from autoscaler.tasks.worker.channel import Channel, DriverGone
from autoscaler.tasks.worker.meter import OomCounter, PeakMeter, max_resident_mb
from autoscaler.tasks.worker.temporary import CommandFolders

_READ_BYTES = 256 * 1024
# Python ignores these, and a command would inherit that.
_RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_NOT_RUNNABLE, _NOT_FOUND = 126, 127
# A launch that fails for one of these may succeed later.
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ETXTBSY)


class _Terminated(BaseException):
    """The worker has received its stop signal, or SIGTERM."""


def _ignore(number: int, frame: object) -> None:
    """Unlike `SIG_IGN`, it also takes a signal that is already pending, of which Python would print a warning."""


def serve_commands(channel: Channel, setup: bytes, stop_signal: signal.Signals) -> NoReturn:
    """Runs commands until `DriverGone` is raised. Once stopped, it ends with its command, and reports no result."""

    def on_stop(handler: Callable[[int, object], None]) -> None:
        for number in {signal.SIGTERM, stop_signal} - {signal.SIGKILL}:
            signal.signal(number, handler)

    def raise_terminated(number: int, frame: object) -> NoReturn:
        on_stop(_ignore)
        raise _Terminated

    folders = None
    if (given := os.environ.pop(FOLDER_PER_TASK, None)) is not None:
        folders = CommandFolders(given if os.path.isabs(given) else "")
    oom_counter, own_mb, environment = OomCounter(), PeakMeter().take_peak_mb(), dict(os.environb)
    command, signals = None, _signal_pipe()
    try:
        try:
            on_stop(raise_terminated)
            channel.send(Kind.READY)
            while True:
                kind, body = channel.receive()
                arguments = body.split(b"\0")
                if kind == Kind.VARIABLES:
                    environment.update(each.partition(b"=")[::2] for each in arguments)
                    continue
                variables = folders.begin(arguments[0], environment) if folders else environment
                try:
                    command = _Command(arguments, variables, channel, signals, folders)
                except OSError as error:
                    if folders:
                        folders.end(succeeded=False)
                    _report_launch_failure(channel, arguments[0], error, own_mb)
                    continue
                status, peak_mb = command.wait()
                command, out_of_memory = None, oom_counter.has_killed()
                if folders:
                    folders.end(succeeded=not (status or out_of_memory))
                if out_of_memory:
                    channel.send(Kind.OUT_OF_MEMORY, [], own_mb + peak_mb)
                else:
                    channel.send(Kind.EXITED, [COMMAND_EXIT.pack(status, oom_counter.can_tell)], own_mb + peak_mb)
        finally:  # Inside the outer block, since the signal often comes just as the driver hangs up.
            on_stop(_ignore)
    except _Terminated:
        if command:
            command.let_end(stop_signal if setup == FORWARD_SIGTERM else None)
        raise SystemExit(128 + stop_signal) from None
    finally:
        if folders:
            folders.close()


def _signal_pipe() -> int:
    """Returns a descriptor that becomes readable on each signal, so that `poll` can wait for a child to exit."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, _ignore)
    return readable


def _report_launch_failure(channel: Channel, program: bytes, error: OSError, own_mb: int) -> None:
    why = b"%s: %s" % (program[:200], str(error.strerror).encode())
    if error.errno == errno.ENOEXEC:  # xargs would hand such a file to a shell.
        why += b"; a script needs a first line such as #!/bin/sh"
    exit = COMMAND_EXIT.pack(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE, True)
    if error.errno in _SHORTAGES:
        channel.send(Kind.STDERR, [b"autoscaler: cannot run %s\n" % why])
        why = b""
    channel.send(Kind.EXITED, [exit, why], own_mb)


class _Command:
    """A running command. It shares the worker's process group, so the manager's signals reach it too."""

    def __init__(
        self,
        arguments: list[bytes],
        environment: dict[bytes, bytes],
        channel: Channel,
        signals: int,
        folders: CommandFolders | None,
    ) -> None:
        if not arguments[0]:
            raise OSError(errno.ENOENT, "the program's name is empty")
        self._channel = channel
        self._signals = signals
        self._folders = folders
        (self._stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        self._pipes = {self._stdout: Kind.STDOUT, stderr: Kind.STDERR}
        redirections = [(os.POSIX_SPAWN_DUP2, stdout_end, 1), (os.POSIX_SPAWN_DUP2, stderr_end, 2)]
        try:
            self._pid = os.posix_spawnp(
                arguments[0], arguments, environment, file_actions=redirections, setsigdef=_RESTORED_SIGNALS
            )
        except OSError:
            self._close_pipes()
            raise
        finally:
            os.close(stdout_end)
            os.close(stderr_end)
        self._is_wanted = True
        self._poll = select.poll()
        for descriptor in (*self._pipes, signals, channel.fileno()):
            self._poll.register(descriptor, select.POLLIN)

    def wait(self) -> tuple[int, int]:
        """Forwards output until the command has exited and its stdout is closed. Returns its status and peak in MiB."""
        try:
            status, usage = self._wait_for_exit()
            if self._pipes:
                self._forward(timeout_ms=0)
        except DriverGone:
            # Nobody will take the result, and a resumed job may already be running this input again.
            self._kill()
            raise
        self._close_pipes()
        code = os.waitstatus_to_exitcode(status)
        if code < 0 and self._is_wanted:  # As a shell does, since such a command has had no chance to say why it ended.
            self._channel.send(Kind.STDERR, [f"autoscaler: signal {-code}: {signal.strsignal(-code)}\n".encode()])
        return code if code >= 0 else 128 - code, max_resident_mb(usage)

    def let_end(self, forwarded: signal.Signals | None) -> None:
        """Gives the command its grace. Its output is read and dropped, so that writing neither blocks nor kills it."""
        self._is_wanted = False
        with suppress(OSError, DriverGone):  # The signal may have come just as `wait` reaped it or closed a pipe.
            if forwarded and not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, forwarded)
            self.wait()

    def _kill(self) -> None:
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        with suppress(ProcessLookupError):  # A group that this worker does not lead may hold the cluster's processes.
            os.kill(self._pid, signal.SIGKILL)

    def _wait_for_exit(self) -> tuple[int, resource.struct_rusage]:
        while True:
            # A daemon that the command started may keep stderr open for good, so its end is not waited for.
            if self._stdout not in self._pipes:
                pid, status, usage = os.wait4(self._pid, os.WNOHANG)
                if pid:
                    return status, usage
            self._forward(timeout_ms=self._folders.pause_ms if self._folders else None)
            if self._folders:
                self._folders.look()

    def _forward(self, timeout_ms: int | None) -> None:
        for descriptor, _ in self._poll.poll(timeout_ms):
            if descriptor == self._signals:
                os.read(descriptor, _READ_BYTES)
            elif descriptor not in self._pipes:  # The driver sends nothing during a task, so it has hung up.
                raise DriverGone
            elif not (data := os.read(descriptor, _READ_BYTES)):
                self._poll.unregister(descriptor)
                del self._pipes[descriptor]
                os.close(descriptor)
            elif self._is_wanted:
                self._channel.send(self._pipes[descriptor], [data])

    def _close_pipes(self) -> None:
        while self._pipes:
            os.close(self._pipes.popitem()[0])
