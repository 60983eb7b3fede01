"""Runs the commands of `autoscaler map` in a worker, and forwards their output to the driver."""

from __future__ import annotations

import os
import resource
import select
import signal
from typing import NoReturn

from autoscaler.tasks.wire import Kind
from autoscaler.tasks.worker.channel import Channel, DriverGone
from autoscaler.tasks.worker.meter import OomCounter, PeakMeter, max_resident_mb

_READ_BYTES = 256 * 1024
_EXIT_POLL_MS = 50
# Python ignores these, and a command would inherit that.
_RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_NOT_RUNNABLE, _NOT_FOUND = 126, 127


def serve_commands(channel: Channel) -> NoReturn:
    """Runs commands until `DriverGone` is raised."""
    oom_counter, own_mb, environment = OomCounter(), PeakMeter().take_peak_mb(), dict(os.environb)
    channel.send(Kind.READY)
    while True:
        arguments = channel.receive()[1].split(b"\0")
        try:
            command = _Command(arguments, environment, channel)
        except OSError as error:
            channel.send(
                Kind.STDERR, [b"autoscaler: cannot run %s: %s\n" % (arguments[0], str(error.strerror).encode())]
            )
            status, peak_mb = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE, 0
        else:
            status, peak_mb = command.wait()
        if oom_counter.has_killed():
            channel.send(Kind.OUT_OF_MEMORY, [], own_mb + peak_mb)
        else:
            channel.send(Kind.EXITED, [b"%d" % status], own_mb + peak_mb)


class _Command:
    """A running command. It shares the worker's process group, so the manager's signals reach it too."""

    def __init__(self, arguments: list[bytes], environment: dict[bytes, bytes], channel: Channel) -> None:
        self._channel = channel
        (self._stdout, stdout_end), (self._stderr, stderr_end) = os.pipe(), os.pipe()
        self._pipes = {self._stdout: Kind.STDOUT, self._stderr: Kind.STDERR}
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
        self._poll = select.poll()
        for descriptor in (*self._pipes, channel.fileno()):
            self._poll.register(descriptor, select.POLLIN)

    def wait(self) -> tuple[int, int]:
        """Forwards output until the command has exited and its stdout is closed. Returns its status and peak in MiB."""
        try:
            status, usage = self._wait_for_exit()
        except DriverGone:
            # Nobody will take the result, and a resumed job may already be running this input again.
            os.killpg(0, signal.SIGKILL)
            raise
        if self._pipes:
            self._forward(timeout_ms=0)
        self._close_pipes()
        code = os.waitstatus_to_exitcode(status)
        return code if code >= 0 else 128 - code, max_resident_mb(usage)

    def _wait_for_exit(self) -> tuple[int, resource.struct_rusage]:
        while self._stdout in self._pipes:
            self._forward(timeout_ms=None)
        # A daemon that the command started may keep stderr open for good, so its end is not waited for.
        while self._pipes:
            pid, status, usage = os.wait4(self._pid, os.WNOHANG)
            if pid:
                return status, usage
            self._forward(_EXIT_POLL_MS)
        return os.wait4(self._pid, 0)[1:]

    def _forward(self, timeout_ms: int | None) -> None:
        for descriptor, _ in self._poll.poll(timeout_ms):
            if descriptor not in self._pipes:  # The driver sends nothing during a task, so it has hung up.
                raise DriverGone
            if data := os.read(descriptor, _READ_BYTES):
                self._channel.send(self._pipes[descriptor], [data])
            else:
                self._poll.unregister(descriptor)
                os.close(descriptor)
                del self._pipes[descriptor]

    def _close_pipes(self) -> None:
        while self._pipes:
            os.close(self._pipes.popitem()[0])
