"""`autoscaler serve`: runs the Control service in the foreground."""

from __future__ import annotations

import argparse
import logging
import signal
from pathlib import Path

from autoscaler.cli.check import check_against_machine
from autoscaler.cli.listening import add_server_flags, listen_endpoint, start_logging
from autoscaler.cli.text import Commands, inert

log = logging.getLogger(__name__)


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("serve", help="run a pool as a gRPC service that survives crashes")
    parser.add_argument("pool_file", metavar="POOL.toml")
    parser.add_argument("--state-dir", metavar="DIR", type=Path, required=True, help="keeps the state; resumed from")
    add_server_flags(parser, "listen on HOST:PORT or unix:PATH, as well as on the private socket in DIR")
    parser.set_defaults(handle=_run)


def _run(arguments: argparse.Namespace) -> int:
    import asyncio

    start_logging(arguments)
    return asyncio.run(_serve(arguments))


async def _serve(arguments: argparse.Namespace) -> int:
    import asyncio

    from autoscaler.api.async_pool import AsyncPool
    from autoscaler.api.pool_file import read_pool_file
    from autoscaler.api.service import serving
    from autoscaler.wire.server import stop_signal

    file = read_pool_file(arguments.pool_file)
    check_against_machine(file)
    pool = AsyncPool(file.profiles, name=file.name, manager=file.manager, state_dir=arguments.state_dir)
    signalled = stop_signal()
    async with serving(pool, file.name, arguments.state_dir, listen_endpoint(arguments)) as service:
        print(inert(f"Serving pool {file.name} on {' and '.join(service.addresses)}"))
        ended = asyncio.create_task(service.until_ended())
        await asyncio.wait((ended, signalled), return_when=asyncio.FIRST_COMPLETED)
        if ended.done() or service.stopping:
            await ended
            return 0
        ended.cancel()
    log.info("The workers go on until their lease runs out. Serve again to adopt them; `autoscaler stop` ends them.")
    return 128 + signal.SIGINT if signalled.result() == signal.SIGINT else 0
