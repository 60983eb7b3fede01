"""The flags and the logging that both servers share."""

from __future__ import annotations

import argparse
import logging
import os

from autoscaler.cli.render.text import inert
from autoscaler.config.manager import Endpoint
from autoscaler.model.errors import InvalidInput

_CREDENTIAL_FLAGS = {
    "token_file": "callers must send the token in this file (default: $AUTOSCALER_TOKEN)",
    "cert_file": "serve TLS with this certificate chain",
    "key_file": "the certificate's private key",
    "ca_file": "callers must have a certificate that this authority signed",
}


def add_server_flags(parser: argparse.ArgumentParser, listen_help: str) -> None:
    group = parser.add_argument_group("listening")
    group.add_argument("--listen", "--address", metavar="ADDRESS", help=listen_help)
    for key, help in _CREDENTIAL_FLAGS.items():
        group.add_argument("--" + key.replace("_", "-"), metavar="FILE", default="", help=help)
    parser.add_argument("--log-level", choices=("debug", "info", "warning", "error"), default="info")


def listen_endpoint(arguments: argparse.Namespace) -> Endpoint | None:
    files = {key: getattr(arguments, key) for key in _CREDENTIAL_FLAGS}
    if arguments.listen:
        return Endpoint(arguments.listen, os.environ.get("AUTOSCALER_TOKEN", ""), **files)
    if any(files.values()):
        raise InvalidInput("a token or a certificate protects the address given by --listen, and there is none")
    return None


class _InertFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return inert(super().formatMessage(record))


def start_logging(arguments: argparse.Namespace) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_InertFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("autoscaler").setLevel(arguments.log_level.upper())
