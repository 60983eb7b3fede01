"""How a command finds its service."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from autoscaler.cli.loading import loading_grpc
from autoscaler.cli.render.text import Commands, add_json_flag
from autoscaler.model.errors import AutoscalerError, InvalidInput, Reason

if TYPE_CHECKING:
    from autoscaler.api.client import Client

Action: TypeAlias = "Callable[[Client, argparse.Namespace], None]"

_RETRY_FOR = "3s"
_CREDENTIAL_FLAGS = {
    "token_file": "send the token in this file (default: $AUTOSCALER_TOKEN)",
    "ca_file": "use TLS, and trust this authority",
    "cert_file": "present this client certificate",
    "key_file": "the certificate's private key",
}


def add_client_command(
    commands: Commands,
    name: str,
    help: str,
    action: Action,
    *,
    prints_data: bool = True,
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=help, description=help[0].upper() + help[1:] + ".")
    group = parser.add_argument_group("finding the service")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--state-dir", metavar="DIR", help="its state folder (default: $AUTOSCALER_STATE_DIR)")
    where.add_argument("--address", help="HOST:PORT or unix:PATH (default: $AUTOSCALER_ADDRESS)")
    for key, flag_help in _CREDENTIAL_FLAGS.items():
        group.add_argument("--" + key.replace("_", "-"), metavar="FILE", help=flag_help)
    group.add_argument("--tls", action="store_true", help="use TLS, and trust the usual authorities")
    group.add_argument(
        "--retry-for", metavar="DURATION", default=_RETRY_FOR, help=f"if it is unreachable (default {_RETRY_FOR})"
    )
    if prints_data:
        add_json_flag(parser)
    parser.set_defaults(handle=lambda arguments: connected(arguments, action))
    return parser


def service_place(arguments: argparse.Namespace) -> tuple[str | None, str | None]:
    """Its address and its state folder, from the flags or else the environment."""
    address = arguments.address or os.environ.get("AUTOSCALER_ADDRESS")
    folder = arguments.state_dir or (None if address else os.environ.get("AUTOSCALER_STATE_DIR"))
    return address, folder


def connected(arguments: argparse.Namespace, action: Action) -> int:
    with loading_grpc():
        from autoscaler.api.client import Client

    address, folder = service_place(arguments)
    if not (address or folder):
        raise InvalidInput("say where the service is, with --state-dir DIR or --address HOST:PORT")
    options = {key: getattr(arguments, key) for key in (*_CREDENTIAL_FLAGS, "state_dir", "tls", "retry_for")}
    try:
        with Client(arguments.address, **options) as client:
            action(client, arguments)
    except AutoscalerError as error:
        if error.reason is Reason.UNAVAILABLE and folder and str(error).startswith("the service at"):
            message = f"no service answers in {folder}; start one with: autoscaler serve POOL.toml --state-dir {folder}"
            raise AutoscalerError(message, error.reason) from None
        raise
    return 0
