"""The driver on the real cluster with nothing above it, so that a test can make each call itself."""

import asyncio
import functools
import secrets
from contextlib import asynccontextmanager

from autoscaler.config.manager import read_manager
from autoscaler.managers.cluster.handles import Slot, Tenant
from autoscaler.managers.cluster.nodes import Nodes, Target
from autoscaler.managers.discovery import make_driver
from autoscaler.model.protocol import ContainerReport, ContainerRequest, ContainerState, Launch, Outcome, Registration
from tests.integration.clusters.lab import PATIENCE

ANYWHERE = Target()


def synchronous(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(test(*arguments, **keywords))

    return run


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (result := condition()):
            await asyncio.sleep(0.05)
    return result


def driver_with(**keys):
    return make_driver(read_manager({"kind": "nomad", "driver": "raw_exec", **keys}).backend)


class Bench:
    def __init__(self, driver, application_id):
        self.driver = driver
        self.nodes = Nodes(lambda _: None)
        self.tenant = Tenant(Registration(application_id, "bench", 1, "controller", lease=1))
        self.attachment = None

    async def attach(self):
        self.attachment = await self.driver.attach(self.tenant)

    async def detach(self):
        """As when the manager dies."""
        attachment, self.attachment = self.attachment, None
        await attachment.close()

    async def submit(self, script, target=ANYWHERE, memory_mb=32, placeholder=False, **launch):
        number = max(self.tenant.slots, default=0) + 1
        launch = Launch("etl", ("/bin/sh", "-c", script), **launch)
        request = ContainerRequest(number, launch, number, 1, memory_mb, placeholder=placeholder)
        slot = self.tenant.slots[number] = Slot(number, request, ContainerReport(number, ContainerState.REQUESTED))
        await self.attachment.submit(slot, target)
        slot.submitted = True
        return slot

    async def start(self, script="exec sleep 600", **settings):
        slot = await self.submit(script, **settings)
        await until(lambda: slot.report.state is ContainerState.RUNNING or slot.exit)
        assert slot.report.state is ContainerState.RUNNING, slot.exit
        return slot

    async def run(self, script, **settings):
        slot = await self.submit(script, **settings)
        await until(lambda: slot.exit)
        return slot

    async def stdout(self, slot):
        return (await self.attachment.read_output(slot, False, "", 10_000)).data.decode()


@asynccontextmanager
async def bench(application_id=None, **keys):
    it = Bench(driver_with(**keys), application_id or secrets.token_hex(4))
    try:
        await it.driver.connect(it.nodes)
        await it.attach()
        yield it
    finally:
        if it.attachment:
            await it.attachment.finish(Outcome.KILLED)
            await it.detach()
        await it.driver.close()
