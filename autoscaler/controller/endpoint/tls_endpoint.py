"""Opens the endpoint for workers on other machines: its port, its certificate and its gateway."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from autoscaler._util.worker_tls import CERTIFICATE_VARIABLE
from autoscaler.controller.endpoint.gateway import Gateway
from autoscaler.controller.endpoint.identity import create_identity, load_identity, save_identity
from autoscaler.controller.endpoint.listener import interface_towards, listen
from autoscaler.model.errors import AutoscalerError, Reason
from autoscaler.rpc.endpoints import join_address, parse_advertise

log = logging.getLogger(__name__)


class TlsEndpoint:
    """Listens at `advertise`, or else on the interface that leads to `cluster_hosts`.

    With a state folder it keeps the port and the certificate of the last run, which adopted workers still use.
    """

    def __init__(
        self,
        advertise: str | None,
        cluster_hosts: Sequence[str],
        routes: Mapping[str, Path],
        socket_dir: Path,
        state_dir: Path | None,
    ) -> None:
        host, port = parse_advertise(advertise) if advertise else (interface_towards(cluster_hosts), 0)
        stored = load_identity(state_dir) if state_dir else None
        identity = stored if stored and stored.host == host else create_identity(host)
        self.move = ""
        """How the address has changed since the last run, if it has."""
        with ExitStack() as cleanup:
            listener = cleanup.enter_context(_listen(host, port, identity.port, cluster_hosts))
            self.gateway = Gateway(listener, identity.server_context(), routes, socket_dir)
            cleanup.callback(self.gateway.close)
            bound_host, port = listener.getsockname()[:2]
            identity, address = replace(identity, port=port), join_address(host, port)
            log.info("Workers reach the pool at %s, which listens on %s", address, join_address(bound_host, port))
            if state_dir and identity != stored:
                save_identity(identity, state_dir)
                if stored:
                    self.move = f"from {join_address(stored.host, stored.port)} to {address}"
                    log.warning("The pool has moved %s, so adopted workers cannot report", self.move)
            self.variables = {"AUTOSCALER_ADDRESS": address, CERTIFICATE_VARIABLE: f"{address}\n{identity.certificate}"}
            """What a worker needs in its environment, besides its token."""
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()


def _listen(host: str, port: int, last_port: int, cluster_hosts: Sequence[str]) -> socket.socket:
    """Listens on `port`. If that is 0, it takes the port of the last run, or else any."""
    if last_port and not port:
        with suppress(OSError):  # Another program has taken the port meanwhile.
            return listen(host, last_port, cluster_hosts)
    try:
        return listen(host, port, cluster_hosts)
    except OSError as error:
        where = join_address(host, port) if port else host
        cause = os.strerror(error.errno) if error.errno else error
        message = f"cannot listen for workers on {where}: {cause}; set `advertise` to another HOST:PORT"
        raise AutoscalerError(message, Reason.UNAVAILABLE) from None
