"""The address and credentials of a gRPC connection."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One end of a gRPC connection: where the server is, and this end's credentials."""

    address: str
    token: str = field(default="", repr=False)
    token_file: str = ""
    ca_file: str = ""
    """The certificate authorities that this end trusts. A server that has one requires client certificates."""
    cert_file: str = ""
    key_file: str = ""
    tls: bool = False
    """For a client with no `ca_file`: use TLS, and trust the system's authorities."""
    pool_certificate: str = field(default="", repr=False)
    """For a worker that calls its pool: the one certificate to trust, as PEM. The connection bypasses any proxy."""
