"""One TCP or HTTP health probe. It goes straight to the address: through no proxy, and after no redirect."""

from __future__ import annotations

import asyncio
import errno
import re
from contextlib import suppress

TIMEOUT = 5.0
_TIME_TO_HANG_UP = 0.25
_MOST_BYTES = 64 * 1024
_STATUS_LINE = re.compile(rb"HTTP/1\.\d (\d{3})\b")
_OUR_OWN_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


async def is_healthy(address: str, http_path: str) -> bool | None:
    """With no path, it only connects. None if this machine could not try, which says nothing about the worker."""
    host, _, port = address.rpartition(":")
    deadline = asyncio.get_running_loop().time() + TIMEOUT
    try:
        async with asyncio.timeout_at(deadline):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port), limit=_MOST_BYTES)
        try:
            # On loopback, a port that nobody listens on can be picked as the source, and so connect to itself.
            if writer.get_extra_info("sockname") == writer.get_extra_info("peername"):
                return False
            if not http_path:
                return True
            writer.write(f"GET {http_path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n".encode())
            async with asyncio.timeout_at(deadline):
                status = await _status(reader)
            await _skip_the_rest(reader)
            return 200 <= status < 400
        finally:
            writer.transport.abort()
    except OSError as error:
        return None if error.errno in _OUR_OWN_SHORTAGES else False
    except (ValueError, OverflowError, EOFError, asyncio.LimitOverrunError):
        return False


async def _status(reader: asyncio.StreamReader) -> int:
    """0 for an answer that is not HTTP."""
    while match := _STATUS_LINE.match(await reader.readline()):
        if (status := int(match[1])) >= 200:
            return status
        while (await reader.readline()).strip():  # The headers of an interim answer.
            pass
    return 0


async def _skip_the_rest(reader: asyncio.StreamReader) -> None:
    """Hanging up on a server in mid-answer would put an error in its log at every probe."""
    with suppress(OSError, EOFError):
        async with asyncio.timeout(_TIME_TO_HANG_UP):
            await reader.readexactly(_MOST_BYTES)
