"""A cluster in memory, whose driver's calls can be made to fail or hang, before or after they take effect."""

import asyncio
import math
from dataclasses import dataclass, field

from autoscaler.managers.cluster.driver import ApplicationListing, ApplicationSession, LeasingDriver, Output
from autoscaler.managers.cluster.nodes import Target
from autoscaler.model.protocol import Capability, ContainerExit, ContainerRequest, ExitStatus, ManagerInfo, Node

NODE_MB = 512
CAPABILITIES = frozenset(
    {Capability.CONSTRAINTS, Capability.PLACEHOLDERS, Capability.SHIPMENTS, Capability.IMAGES, Capability.RESOURCES}
)


@dataclass
class Container:
    request: ContainerRequest
    target: Target
    memory_mb: int
    node: str = ""
    started: bool = False
    exit: ContainerExit | None = None
    output: list[bytes] = field(default_factory=lambda: [b"", b""])


@dataclass
class Fault:
    error: BaseException | None
    """What the call raises. With None, the call hangs until the fault is cleared."""
    took_effect: bool
    """Whether the call changes the cluster before it fails or hangs."""
    times: float
    hits: int = 0
    cleared: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryCluster:
    """A cluster that outlives its managers. Its containers obey the same SIMULATED_ variables as simulated ones."""

    def __init__(self):
        self.nodes = {name: Node(name, NODE_MB, {"name": name}, hostname=name) for name in "ab"}
        self.applications = {}
        """Each application's containers, by handle id."""
        self.marks = {}
        """Each application's pool name and liveness lease."""
        self.outcomes = {}
        self.records = {}
        """The `ApplicationRecord` of each attached application."""
        self.faults = {}
        self.calls = []
        self.starts = []
        self.reporting = True
        self.listener = None

    def containers(self):
        return [each for containers in self.applications.values() for each in containers.values()]

    def times_of(self, name):
        return [time for call, time in self.calls if call == name]

    async def call(self, name, effect):
        self.calls.append((name, asyncio.get_running_loop().time()))
        fault = self.faults.get(name)
        if fault and fault.hits >= fault.times:
            fault = None
        if fault:
            fault.hits += 1
        await asyncio.sleep(0)
        if fault and not fault.took_effect:
            await self._apply_fault(fault)
        result = effect()
        self.step()
        if fault and fault.took_effect:
            await self._apply_fault(fault)
        return result

    async def _apply_fault(self, fault):
        if fault.error:
            raise fault.error.with_traceback(None)
        await fault.cleared.wait()

    def renew(self, application):
        if "marked" in application.notes and application.id not in self.marks:
            application.lost("the application was removed")
        else:
            self.marks[application.id] = (application.registration.name, application.liveness())
            application.note(marked="yes")

    def put_node(self, node):
        self.nodes[node.id] = node
        self.listener.put(node)
        self.step()

    def end(self, container, status):
        container.exit = container.exit or ContainerExit(status)
        self.step()

    def step(self):
        """Places and starts the containers that can run, and reports every container's state to its handle."""
        for container in self.containers():
            if not (container.node or container.exit):
                self._place(container)
            if container.node and not (container.started or container.exit or container.request.placeholder):
                self._start(container)
        for application_id, application in self.records.items() if self.reporting else ():
            for handle in list(application.handles.values()):
                self._report(handle, self.applications.get(application_id, {}).get(handle.id))

    def _place(self, container):
        for name in sorted(self.nodes, key=lambda name: name == container.target.disfavored):
            used = sum(each.memory_mb for each in self.containers() if each.node == name and not each.exit)
            fits = used + container.memory_mb <= self.nodes[name].memory_mb
            if fits and container.target.allows(name) and self.nodes[name].state == "active":
                container.node = name
                return

    def _start(self, container):
        env = container.request.launch.env
        container.started = True
        self.starts.append(container.request.id)
        container.output[0] += env.get("SIMULATED_OUTPUT", "").encode()
        if int(env.get("SIMULATED_MEMORY_MB", 0)) > container.memory_mb:
            container.exit = ContainerExit(ExitStatus.EXCEEDED_PHYSICAL_MEMORY, out_of_memory=True)
        elif "SIMULATED_EXIT_CODE" in env:
            container.exit = ContainerExit(int(env["SIMULATED_EXIT_CODE"]))

    def _report(self, handle, container):
        if container is None:
            if handle.submitted:
                handle.vanished("the cluster does not have it")
            return
        if container.node:
            handle.granted(container.node, container.memory_mb, f"native-{handle.id}")
        else:
            handle.waits("no node has room")
        if container.started:
            handle.runs(container.node, container.memory_mb, f"native-{handle.id}")
        if container.exit:
            handle.ends(container.exit)


class MemoryDriver(LeasingDriver):
    def __init__(self, cluster):
        self._cluster = cluster

    async def connect(self, nodes):
        self._cluster.listener = nodes
        await self._cluster.call("connect", lambda: nodes.put_all(self._cluster.nodes.values()))
        return ManagerInfo("memory", NODE_MB, capabilities=CAPABILITIES)

    async def attach(self, application):
        def attach():
            self._cluster.renew(application)
            containers = self._cluster.applications.setdefault(application.id, {})
            for orphan in containers.keys() - application.handles.keys():
                del containers[orphan]
            self._cluster.records[application.id] = application
            return MemorySession(self._cluster, application, containers)

        return await self._cluster.call("attach", attach)

    async def applications(self):
        cluster = self._cluster
        return await cluster.call(
            "applications",
            lambda: [
                ApplicationListing(key, *each, len(cluster.applications[key])) for key, each in cluster.marks.items()
            ],
        )

    async def remove_application(self, seen):
        def remove():
            if self._cluster.marks[seen.id] != (seen.pool, seen.liveness):
                return False
            del self._cluster.marks[seen.id]
            self._cluster.applications.pop(seen.id).clear()
            return True

        return await self._cluster.call("remove_application", remove)

    async def close(self):
        self._cluster.records.clear()


class MemorySession(ApplicationSession):
    def __init__(self, cluster, application, containers):
        self._cluster, self._application, self._containers = cluster, application, containers

    async def submit(self, handle, target):
        container = Container(handle.request, target, handle.request.memory_mb)
        await self._cluster.call("submit", lambda: self._containers.setdefault(handle.id, container))

    async def retarget(self, handle, target):
        await self._cluster.call("retarget", lambda: setattr(self._containers[handle.id], "target", target))

    async def start_held(self, handle):
        await self._cluster.call("start_held", lambda: setattr(self._containers[handle.id], "request", handle.request))

    async def stop(self, handle, grace):
        def stop():
            container = self._containers.get(handle.id)
            if container is None:
                handle.vanished("it never came")
            elif not (grace and container.started and "SIMULATED_IGNORES_SIGTERM" in container.request.launch.env):
                self._cluster.end(container, 143)

        await self._cluster.call("stop", stop)

    async def read_output(self, handle, stderr, cursor, most):
        data = await self._cluster.call("read_output", lambda: self._containers[handle.id].output[stderr])
        return Output(data[int(cursor or 0) :][-most:], str(len(data)))

    async def remove(self, handle):
        await self._cluster.call("remove", lambda: self._containers.pop(handle.id, None))

    async def renew(self):
        await self._cluster.call("renew", lambda: self._cluster.renew(self._application))

    async def finish(self, outcome):
        def finish():
            assert not self._containers
            self._cluster.applications.pop(self._application.id, None)
            self._cluster.marks.pop(self._application.id, None)
            self._cluster.outcomes[self._application.id] = outcome
            self._application.note(finished="yes")

        await self._cluster.call("finish", finish)

    async def close(self):
        self._cluster.records.pop(self._application.id, None)
        self._application.note(closed="yes")


def fault(error=None, *, took_effect=False, times=math.inf):
    return Fault(error, took_effect, times)
