"""Reads a pod's log incrementally.

Kubernetes can start a log only at a whole second, so reads overlap. A cursor therefore holds the timestamp of the last
line read, and the number of bytes read since the first line with that timestamp.
"""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from autoscaler.managers.cluster.driver import Output, OutputAfterGap
from autoscaler.managers.kubernetes.api import Api, ApiError
from autoscaler.managers.kubernetes.names import WORKER_CONTAINER

_STAMP = re.compile(rb"^(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) ", re.MULTILINE)
_OUT_OF_ORDER = timedelta(seconds=1)
"""How far a read goes back, because stdout and stderr are timestamped separately and may be merged out of order."""


async def read_output(api: Api, pod_name: str, cursor: str, most: int) -> Output:
    query: dict[str, object] = {"container": WORKER_CONTAINER, "timestamps": "true"}
    if cursor:
        since = datetime.fromisoformat(cursor.split()[0]).astimezone(UTC) - _OUT_OF_ORDER
        query["sinceTime"] = f"{since:%Y-%m-%dT%H:%M:%SZ}"
    stamped, is_cut = bytearray(), False
    try:
        async with api.open("GET", api.path("pods", pod_name, "log"), None, query) as response:
            async for piece in response.content.iter_any():
                stamped += piece
                if len(stamped) > 2 * most:
                    del stamped[: stamped.find(b"\n", -most) + 1 or -most]
                    is_cut = True
    except ApiError as error:
        if error.code not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):  # The pod never started, or is gone.
            raise
    output = unread(bytes(stamped), cursor)
    return OutputAfterGap(*output) if is_cut and not cursor else output


def unread(stamped: bytes, cursor: str) -> Output:
    """Returns the part of a timestamped log that follows `cursor`, without the timestamps."""
    # A last line with no timestamp is the kubelet's message that the log is gone, and not the worker's output.
    last = _STAMP.match(stamped, stamped.rfind(b"\n", 0, -1) + 1)
    if not last:
        return Output(b"", cursor)
    stamp, _, count = cursor.partition(" ")
    seen = _first_line(stamped, stamp.encode()) if cursor else -1
    start = 0 if seen < 0 else seen + int(count)
    # If the last read ended in mid-line, the rest of that line has no timestamp to strip.
    line_end = start if start == 0 or stamped[start - 1 : start] == b"\n" else stamped.find(b"\n", start) + 1 or None
    data = stamped[start:line_end] + (b"" if line_end is None else _STAMP.sub(b"", stamped[line_end:]))
    kind = OutputAfterGap if cursor and seen < 0 else Output
    return kind(data, f"{last[1].decode()} {len(stamped) - _first_line(stamped, last[1])}")


def _first_line(stamped: bytes, stamp: bytes) -> int:
    return (b"\n" + stamped).find(b"\n" + stamp + b" ")
