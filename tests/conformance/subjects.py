"""The backends under test. To add one, list its `Subject` in `SUBJECTS`; a real cluster needs only its `Lab`."""

from abc import ABC, abstractmethod
from contextlib import closing, contextmanager
from dataclasses import dataclass

from autoscaler.model.endpoint import Endpoint
from tests.managers.cluster.bench import Bench
from tests.support.manager import Manager
from tests.support.workers import python

POOL_NAME = "conformance"


@dataclass(frozen=True)
class Work:
    """What a container does, in the order of the fields."""

    ignores_sigterm: bool = False
    prints: str = ""
    """A line for standard output."""
    needs_mb: int = 0
    exits: int | None = None
    """None runs for ever."""


class Subject(ABC):
    kind: str
    small_mb = 64
    """Enough for any work that needs no memory of its own."""
    image = ""
    has_addresses = True
    """Whether its containers can really listen on a port."""

    @abstractmethod
    def serving(self, folder):
        """A context manager that gives a manager's `Endpoint`. Each node has room for four small containers."""

    def express(self, work):
        """The command and environment that do `work`."""
        steps = [
            work.ignores_sigterm and "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
            work.prints and f"print({work.prints!r}, flush=True)",
            work.needs_mb and f"held = b'x' * ({work.needs_mb} << 20)",
            "time.sleep(3600)" if work.exits is None else f"sys.exit({work.exits})",
        ]
        return python("\n".join(filter(None, steps))), {}


class Local(Subject):
    kind = "local"

    @contextmanager
    def serving(self, folder):
        config = folder / "nodes.toml"
        config.write_text("".join(f'[[manager.nodes]]\nname = "{name}"\nmemory = "512MiB"\n' for name in "ab"))
        with Manager(folder, self.kind, "--config", config, "--state-dir", folder / "state") as manager:
            yield Endpoint(manager.address)


class Simulated(Subject):
    kind = "simulated"
    has_addresses = False

    @contextmanager
    def serving(self, folder):
        with Manager(folder, self.kind, "--nodes", 2, "--node-memory", "512MiB") as manager:
            yield Endpoint(manager.address)

    def express(self, work):
        settings = {
            "SIMULATED_IGNORES_SIGTERM": work.ignores_sigterm and "1",
            "SIMULATED_OUTPUT": work.prints and work.prints + "\n",
            "SIMULATED_MEMORY_MB": work.needs_mb and str(work.needs_mb),
        }
        if work.exits is not None:
            settings |= {"SIMULATED_SECONDS": "0", "SIMULATED_EXIT_CODE": str(work.exits)}
        return ("simulated",), {name: value for name, value in settings.items() if value}


class InMemory(Simulated):
    """The layer that all real clusters share, over a cluster in memory."""

    kind = "memory"

    @contextmanager
    def serving(self, folder):
        with closing(Bench(folder / "state")) as bench:
            bench.start(has_successor=False)
            yield bench.endpoint


SUBJECTS = (Local(), Simulated(), InMemory())
