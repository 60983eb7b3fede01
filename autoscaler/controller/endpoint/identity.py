"""The address, key and certificate by which workers on other machines know their pool."""

from __future__ import annotations

import ipaddress
import logging
import ssl
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from autoscaler._util.files import write_private
from autoscaler.model.errors import AutoscalerError, Reason

IDENTITY_NAME = "endpoint.json"
# The certificate is trusted only by the pool's own workers. It must not depend on their clocks, or expire under them.
_VALID_FROM, _VALID_UNTIL = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Identity:
    """Its fields are the keys of the file in the state folder."""

    host: str
    port: int
    certificate: str
    key: str = field(repr=False)

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile("w") as file:  # The `ssl` module takes a key only from a file.
            file.write(self.key + self.certificate)
            file.flush()
            context.load_cert_chain(file.name, password="")
        return context


def create_identity(host: str) -> Identity:
    """Makes a key and a self-signed certificate for `host`. The port is left 0."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError:
        raise AutoscalerError(
            "workers on other machines reach the pool over TLS, which needs the cryptography package; "
            "install it with pip install 'workforce-autoscaler[advertise]'",
            Reason.UNSUPPORTED,
        ) from None
    try:
        subject: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host)
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "autoscaler pool")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), _VALID_FROM, _VALID_UNTIL)
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(host, 0, certificate.public_bytes(pem).decode(), key_pem.decode())


def load_identity(state_dir: Path) -> Identity | None:
    """Returns the identity of an earlier run, or None if there is none that can be used."""
    path = state_dir / IDENTITY_NAME
    try:
        with suppress(FileNotFoundError):
            identity = msgspec.json.decode(path.read_bytes(), type=Identity)
            identity.server_context()
            if not 0 < identity.port < 2**16:
                raise ValueError("not a port")
            return identity
    except (OSError, ValueError, msgspec.DecodeError):
        log.warning("%s is damaged, so adopted workers cannot report until they are replaced", path)
    return None


def save_identity(identity: Identity, state_dir: Path) -> None:
    path = state_dir / IDENTITY_NAME
    draft = path.with_suffix(".new")
    try:
        write_private(draft, msgspec.json.encode(identity))
        draft.replace(path)
    except OSError as error:
        log.warning("Cannot write %s: %s. Workers that start now cannot report after a restart", path, error.strerror)
