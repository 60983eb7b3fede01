"""Loads Hadoop's configuration files, and reads what the ResourceManager does not tell."""

from __future__ import annotations

from autoscaler.managers.yarn.hadoop.jvm import Java, hadoop

# Hadoop retries in silence for up to 15 minutes. Our callers retry, and say what they are waiting for.
_OVERRIDES = {
    "yarn.resourcemanager.connect.max-wait.ms": 1000,
    "yarn.resourcemanager.connect.retry-interval.ms": 500,
    "yarn.client.failover-max-attempts": 6,
    "yarn.client.failover-sleep-base-ms": 100,
    "yarn.client.failover-sleep-max-ms": 500,
    "yarn.client.nodemanager-connect.max-wait-ms": 1000,
    "yarn.client.nodemanager-connect.retry-interval-ms": 500,
    "yarn.client.application-client-protocol.poll-interval-ms": 50,
    "ipc.client.connect.max.retries": 0,
    "ipc.client.connect.max.retries.on.timeouts": 0,
    "ipc.client.connect.timeout": 3000,
    "ipc.client.rpc-timeout.ms": 20_000,
    "yarn.timeline-service.enabled": "false",
    "yarn.timeline-service.generic-application-history.enabled": "false",
}


def load_configuration() -> Java:
    configuration = hadoop("yarn.conf.YarnConfiguration")()
    for key, value in _OVERRIDES.items():
        configuration.set(key, str(value))
    configuration.size()  # The files are read at first use.
    return configuration


def read_address(configuration: Java) -> str:
    prefix = "yarn.resourcemanager"
    if not configuration.getBoolean(f"{prefix}.ha.enabled", False):
        return str(configuration.get(f"{prefix}.address"))
    return " or ".join(
        str(configuration.get(f"{prefix}.address.{each}") or configuration.get(f"{prefix}.hostname.{each}"))
        for each in configuration.getTrimmedStrings(f"{prefix}.ha.rm-ids")
    )


def read_increment_mb(configuration: Java) -> int:
    """If our copy of the configuration differs, the granted size still holds."""
    if "FairScheduler" not in configuration.get("yarn.resourcemanager.scheduler.class", ""):
        return max(1, int(configuration.getInt("yarn.scheduler.minimum-allocation-mb", 1024)))
    newer = configuration.getTrimmed("yarn.resource-types.memory-mb.increment-allocation", "")
    older = configuration.getInt("yarn.scheduler.increment-allocation-mb", 1024)
    return max(1, int(newer if newer.isdigit() else older))
