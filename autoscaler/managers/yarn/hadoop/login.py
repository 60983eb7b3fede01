"""The manager's Hadoop login, and the delegation tokens that let containers act as that user."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable

from cachetools import TTLCache

from autoscaler.managers.yarn.hadoop.jvm import Java, hadoop, java
from autoscaler.managers.yarn.options import Options
from autoscaler.model.errors import AutoscalerError, Reason

_TOKEN_CACHE_TTL = 3600.0


class Login:
    """Logs in with the keytab, or else as the current user. Its methods block."""

    def __init__(self, configuration: Java, options: Options) -> None:
        users = hadoop("security.UserGroupInformation")
        users.setConfiguration(configuration)
        self.uses_kerberos = bool(users.isSecurityEnabled())
        if options.keytab:
            if not self.uses_kerberos:
                raise AutoscalerError(
                    "manager.keytab is set, but hadoop.security.authentication in core-site.xml is not kerberos",
                    Reason.INVALID_ARGUMENT,
                )
            users.loginUserFromKeytab(options.principal, options.keytab)
        self.user = users.getLoginUser()
        if self.uses_kerberos and not self.user.hasKerberosCredentials() and self.user.getTokens().isEmpty():
            raise AutoscalerError(
                "the cluster uses Kerberos, and there is no ticket; run kinit, or set manager.principal and keytab",
                Reason.UNAUTHENTICATED,
            )
        self.name: str = self.user.getShortUserName()
        self._configuration = configuration
        self._tokens: TTLCache[str, Java] = TTLCache(1000, _TOKEN_CACHE_TTL, time.monotonic)
        self._lock = threading.Lock()

    def as_short_name(self) -> Java:
        """Returns the same user without the Kerberos realm. The cluster must allow this as it would any proxy user."""
        return hadoop("security.UserGroupInformation").createProxyUser(self.name, self.user)

    def credentials(self, paths: Iterable[Java] = ()) -> Java:
        """Returns delegation tokens for the default file system and those of `paths`. Empty without Kerberos."""
        credentials = hadoop("security.Credentials")()
        if self.uses_kerberos:
            systems = [hadoop("fs.FileSystem").get(self._configuration)]
            systems += [path.getFileSystem(self._configuration) for path in paths]
            for system in systems:
                credentials.addAll(self._tokens_for(system))
        return credentials

    def _tokens_for(self, system: Java) -> Java:
        key = str(system.getUri())
        with self._lock:
            tokens = self._tokens.get(key)
            if tokens is None:
                self.user.checkTGTAndReloginFromKeytab()
                tokens = hadoop("security.Credentials")()
                renewer = hadoop("yarn.client.util.YarnClientUtils").getRmPrincipal(self._configuration)
                system.addDelegationTokens(renewer, tokens)
                self._tokens[key] = tokens
            return tokens


def serialized(credentials: Java) -> Java:
    buffer = hadoop("io.DataOutputBuffer")()
    credentials.writeTokenStorageToStream(buffer)
    return java("nio.ByteBuffer").wrap(buffer.getData(), 0, buffer.getLength())
