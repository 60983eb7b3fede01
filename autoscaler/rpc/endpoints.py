"""Reads an endpoint's address and credentials."""

from __future__ import annotations

import hashlib
import ipaddress
import os
import re
import socket
import stat
from pathlib import Path

from autoscaler._util.text import decode_text
from autoscaler.model.endpoint import Endpoint
from autoscaler.model.errors import InvalidInput, quoted

MAX_MESSAGE_BYTES = 4 * 1024 * 1024
_LARGEST_CREDENTIAL_BYTES = 1024 * 1024
LONGEST_SOCKET_PATH = 100


def socket_path(address: str) -> Path | None:
    return Path(re.sub("^unix:(//)?", "", address)) if address.startswith("unix:") else None


def is_on_this_machine(address: str) -> bool:
    if socket_path(address):
        return True
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) <= 65_535):
        raise InvalidInput(f"{quoted(address)} is not an address; write HOST:PORT or unix:PATH")
    return is_loopback(host)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def read_token(endpoint: Endpoint) -> str:
    token = endpoint.token
    if endpoint.token_file:
        token = _read_credential(endpoint.token_file)
    if (token or endpoint.token_file) and not re.fullmatch(r"[!-~]{1,4096}", token.strip()):
        raise InvalidInput(f"{endpoint.token_file or 'the token'}: must be one word of printable ASCII characters")
    return token.strip()


def read_key_pair(endpoint: Endpoint) -> tuple[bytes, bytes] | None:
    """The private key and its certificate chain."""
    if bool(endpoint.cert_file) != bool(endpoint.key_file):
        raise InvalidInput("a certificate file and a key file must be given together")
    return (read_pem(endpoint.key_file), read_pem(endpoint.cert_file)) if endpoint.cert_file else None


def read_pem(path: str) -> bytes:
    content = _read_credential(path)
    if path and "-----BEGIN " not in content:
        raise InvalidInput(f"{path}: not a PEM file")
    return content.encode()


def _read_credential(path: str) -> str:
    if not path:
        return ""
    try:
        with open(path, "rb") as file:
            # The text around a PEM block may be in any encoding. A token with a replaced byte is refused later.
            return decode_text(file.read(_LARGEST_CREDENTIAL_BYTES), errors="replace")
    except OSError as error:
        raise InvalidInput(f"{path}: cannot be read: {error.strerror}") from None


def make_private_folder(folder: Path) -> None:
    """Whoever can reach a socket in it can run commands, so only its owner may open it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.stat()
        if found.st_uid != os.geteuid():
            raise InvalidInput(f"{folder} belongs to another user; choose a folder of your own")
        if found.st_mode & 0o077:
            folder.chmod(stat.S_IMODE(found.st_mode) & ~0o077)
    except OSError as error:
        raise InvalidInput(f"cannot use the folder {folder}: {error.strerror}") from None


def socket_address(folder: Path, name: str) -> str:
    """In `folder` where that is possible; else at a private place that follows from it."""
    path = str(folder.resolve() / name)
    # The kernel limits a socket's path, and gRPC reads its address as a URI.
    if len(path) > LONGEST_SOCKET_PATH or not path.isascii() or set(path) & set("%?# "):
        short = Path(f"/tmp/autoscaler-sockets-{os.geteuid()}")
        if short.is_symlink():
            raise InvalidInput(f"{short} is a symbolic link; remove it")
        make_private_folder(short)
        path = str(short / f"{hashlib.blake2b(os.fsencode(path), digest_size=12).hexdigest()}.sock")
    return f"unix:{path}"


def has_listener(path: Path) -> bool:
    """Also if it is paused: the kernel takes its connections, until its queue is full."""
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        try:
            client.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True
