"""An application touches only its own jobs, and cleanup removes only abandoned applications."""

from autoscaler.managers.cluster.handles import LivenessLease
from autoscaler.model.protocol import ExitStatus, Outcome
from tests.integration.nomad.harness import attached_driver, synchronous, until


def jobs(nomad):
    return {job["ID"] for job in nomad.api("jobs")}


@synchronous
async def test_an_application_removes_its_own_strays_and_nobody_elses(nomad):
    async with attached_driver("a") as harness, attached_driver("a-1") as other:
        kept, stray = await harness.submit(":", memory_mb=4096), await harness.start()
        await other.submit(":", memory_mb=4096)
        await harness.detach()
        del harness.application.handles[stray.id]
        await harness.attach()
        await until(lambda: jobs(nomad) == {"autoscaler-a~1", "autoscaler-a-1~1"})
        assert kept.exit is None
        await harness.session.finish(Outcome.KILLED)
        assert jobs(nomad) == {"autoscaler-a-1~1"}
        assert [each["Path"] for each in nomad.api("vars")] == ["autoscaler/a-1"]


@synchronous
async def test_cleanup_spares_a_renewed_application_and_a_removed_one_stays_removed(nomad):
    async with attached_driver() as harness:
        handle = await harness.start()
        [seen] = await harness.driver.applications()
        assert (seen.id, seen.pool, seen.containers, seen.liveness.lease) == (harness.application.id, "harness", 1, 1)
        await harness.session.renew()
        assert not await harness.driver.remove_application(seen)
        assert len(jobs(nomad)) == 1

        await harness.detach()
        assert await harness.driver.remove_application(*await harness.driver.applications())
        await harness.attach()
        assert (handle.exit.status, harness.application.outcome) == (ExitStatus.APPLICATION_ENDED, Outcome.KILLED)
        assert nomad.api("jobs") == nomad.api("vars") == []


@synchronous
async def test_cleanup_finds_jobs_that_have_lost_their_lease(nomad):
    async with attached_driver() as harness:
        await harness.submit(":", memory_mb=4096)
        nomad.api(f"var/autoscaler/{harness.application.id}", method="DELETE")
        [seen] = await harness.driver.applications()
        assert (seen.pool, seen.liveness) == ("harness", LivenessLease(0, 0))
        assert await harness.driver.remove_application(seen)
        assert not jobs(nomad)
