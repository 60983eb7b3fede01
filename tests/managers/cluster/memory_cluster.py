"""A cluster in memory, whose driver's calls can be made to fail or hang, before or after they take effect."""

import asyncio
import math
from dataclasses import dataclass, field

from autoscaler.managers.cluster.driver import Attachment, MarkingDriver, Output, Sighting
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
    error: Exception | None
    """None hangs until the fault is lifted."""
    took_effect: bool
    times: float
    met: int = 0
    lifted: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryCluster:
    """It outlives its managers. Containers act by the same variables as simulated ones."""

    def __init__(self):
        self.nodes = {name: Node(name, NODE_MB, {"name": name}, hostname=name) for name in "ab"}
        self.applications = {}
        """Each one's containers, by slot."""
        self.marks = {}
        """Each one's pool name and mark."""
        self.outcomes = {}
        self.tenants = {}
        self.faults = {}
        self.calls = []
        self.starts = []
        self.reports_flow = True
        self.listener = None

    def containers(self):
        return [each for containers in self.applications.values() for each in containers.values()]

    def times_of(self, name):
        return [time for call, time in self.calls if call == name]

    async def call(self, name, effect):
        self.calls.append((name, asyncio.get_running_loop().time()))
        fault = self.faults.get(name)
        if fault and fault.met >= fault.times:
            fault = None
        if fault:
            fault.met += 1
        await asyncio.sleep(0)
        if fault and not fault.took_effect:
            await self._suffer(fault)
        result = effect()
        self.settle()
        if fault and fault.took_effect:
            await self._suffer(fault)
        return result

    async def _suffer(self, fault):
        if fault.error:
            raise fault.error.with_traceback(None)
        await fault.lifted.wait()

    def renew(self, tenant):
        if "marked" in tenant.notes and tenant.id not in self.marks:
            tenant.lost("the application was removed")
        else:
            self.marks[tenant.id] = (tenant.registration.name, tenant.mark())
            tenant.note(marked="yes")

    def put_node(self, node):
        self.nodes[node.id] = node
        self.listener.put(node)
        self.settle()

    def end(self, container, status):
        container.exit = container.exit or ContainerExit(status)
        self.settle()

    def settle(self):
        for container in self.containers():
            if not (container.node or container.exit):
                self._place(container)
            if container.node and not (container.started or container.exit or container.request.placeholder):
                self._start(container)
        for application_id, tenant in self.tenants.items() if self.reports_flow else ():
            for slot in list(tenant.slots.values()):
                self._report(slot, self.applications.get(application_id, {}).get(slot.id))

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

    def _report(self, slot, container):
        if container is None:
            if slot.submitted:
                slot.vanished("the cluster does not have it")
            return
        if container.node:
            slot.granted(container.node, container.memory_mb, f"native-{slot.id}")
        else:
            slot.waits("no node has room")
        if container.started:
            slot.runs(container.node, container.memory_mb, f"native-{slot.id}")
        if container.exit:
            slot.ends(container.exit)


class MemoryDriver(MarkingDriver):
    def __init__(self, cluster):
        self._cluster = cluster

    async def connect(self, nodes):
        self._cluster.listener = nodes
        await self._cluster.call("connect", lambda: nodes.put_all(self._cluster.nodes.values()))
        return ManagerInfo("memory", NODE_MB, capabilities=CAPABILITIES)

    async def attach(self, tenant):
        def attach():
            self._cluster.renew(tenant)
            containers = self._cluster.applications.setdefault(tenant.id, {})
            for stray in containers.keys() - tenant.slots.keys():
                del containers[stray]
            self._cluster.tenants[tenant.id] = tenant
            return MemoryAttachment(self._cluster, tenant, containers)

        return await self._cluster.call("attach", attach)

    async def applications(self):
        cluster = self._cluster
        return await cluster.call(
            "applications",
            lambda: [Sighting(key, *each, len(cluster.applications[key])) for key, each in cluster.marks.items()],
        )

    async def remove_application(self, seen):
        def remove():
            if self._cluster.marks[seen.id] != (seen.pool, seen.mark):
                return False
            del self._cluster.marks[seen.id]
            self._cluster.applications.pop(seen.id).clear()
            return True

        return await self._cluster.call("remove_application", remove)

    async def close(self):
        self._cluster.tenants.clear()


class MemoryAttachment(Attachment):
    def __init__(self, cluster, tenant, containers):
        self._cluster, self._tenant, self._containers = cluster, tenant, containers

    async def submit(self, slot, target):
        container = Container(slot.request, target, slot.request.memory_mb)
        await self._cluster.call("submit", lambda: self._containers.setdefault(slot.id, container))

    async def retarget(self, slot, target):
        await self._cluster.call("retarget", lambda: setattr(self._containers[slot.id], "target", target))

    async def start_held(self, slot):
        await self._cluster.call("start_held", lambda: setattr(self._containers[slot.id], "request", slot.request))

    async def stop(self, slot, grace):
        def stop():
            container = self._containers.get(slot.id)
            if container is None:
                slot.vanished("it never came")
            elif not (grace and container.started and "SIMULATED_IGNORES_SIGTERM" in container.request.launch.env):
                self._cluster.end(container, 143)

        await self._cluster.call("stop", stop)

    async def read_output(self, slot, stderr, cursor, most):
        data = await self._cluster.call("read_output", lambda: self._containers[slot.id].output[stderr])
        return Output(data[int(cursor or 0) :][-most:], str(len(data)))

    async def remove(self, slot):
        await self._cluster.call("remove", lambda: self._containers.pop(slot.id, None))

    async def renew(self):
        await self._cluster.call("renew", lambda: self._cluster.renew(self._tenant))

    async def finish(self, outcome):
        def finish():
            assert not self._containers
            self._cluster.applications.pop(self._tenant.id, None)
            self._cluster.marks.pop(self._tenant.id, None)
            self._cluster.outcomes[self._tenant.id] = outcome
            self._tenant.note(finished="yes")

        await self._cluster.call("finish", finish)

    async def close(self):
        self._cluster.tenants.pop(self._tenant.id, None)
        self._tenant.note(closed="yes")


def fault(error=None, *, took_effect=False, times=math.inf):
    return Fault(error, took_effect, times)
