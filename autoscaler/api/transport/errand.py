"""One operation on a service: its calls, their retries, and its cancelling."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any, NoReturn

import grpc
import tenacity

from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason
from autoscaler.rpc.connection import Connection
from autoscaler.rpc.endpoints import MAX_MESSAGE_BYTES, socket_path
from autoscaler.rpc.errors import is_retryable
from autoscaler.rpc.sockets import has_listener

CALL_DEADLINE = 60.0


class Errand:
    """One operation, which may take several calls. Any thread may cancel it."""

    def __init__(self, connection: Connection, patience: float) -> None:
        self._connection = connection
        self._patience = patience
        self._cancelled = threading.Event()
        self._call: Any = None
        self._failing_since: float | None = None

    def cancel(self) -> None:
        self._cancelled.set()
        if self._call is not None:
            self._call.cancel()

    def pause(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise CancelledError

    def ask(self, method: Any, request: Any, deadline: float | None = CALL_DEADLINE) -> Any:
        with self._connection.translating_errors():
            try:
                return self._start(method.future, request, deadline).result()
            except grpc.FutureCancelledError:
                raise CancelledError from None

    def read(self, method: Any, request: Any, deadline: float | None = None) -> Iterator[Any]:
        with self._connection.translating_errors():
            yield from self._start(method, request, deadline)

    def _start(self, method: Any, request: Any, deadline: float | None) -> Any:
        if request.ByteSize() > MAX_MESSAGE_BYTES:
            raise InvalidInput(f"the call is over the limit of {MAX_MESSAGE_BYTES:,} bytes", Reason.LIMIT_EXCEEDED)
        self._call = method(request, timeout=deadline, metadata=self._connection.metadata)
        if self._cancelled.is_set():
            self._call.cancel()
        return self._call

    def retrying(self, until: float = 0.0) -> tenacity.Retrying:
        """Gives up once the service has been away for our patience, and the monotonic time `until` has passed."""

        def gives_up(state: tenacity.RetryCallState) -> bool:
            now = time.monotonic()
            # The service sends a header as it takes a long call, so each outage is counted from its own start.
            if self._failing_since is None or (self._call is not None and self._call.initial_metadata()):
                self._failing_since = now
            return self._cancelled.is_set() or now >= max(until, self._failing_since + self._patience)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_retryable),
            wait=tenacity.wait_random_exponential(multiplier=0.05, max=0.5),
            stop=gives_up,
            retry_error_callback=self._give_up,
        )

    def _give_up(self, state: tenacity.RetryCallState) -> NoReturn:
        error = state.outcome and state.outcome.exception()
        assert error
        # Any other message is the service's own, about its manager.
        was_silent = str(error).startswith(self._connection.peer)
        address = self._connection.address
        if was_silent and not self._cancelled.is_set() and (path := socket_path(address)) and has_listener(path):
            raise AutoscalerError(
                f"a service is running at {address}, but cannot be reached; "
                "resume it if it is paused, or try again if it is overloaded",
                Reason.UNAVAILABLE,
            ) from error
        raise error
