"""What an application touches, and what cleanup does."""

from autoscaler.managers.cluster.handles import LivenessLease
from autoscaler.model.protocol import ExitStatus, Outcome
from tests.integration.nomad.bench import bench, synchronous, until


def jobs(nomad):
    return {job["ID"] for job in nomad.api("jobs")}


@synchronous
async def test_an_application_removes_its_own_strays_and_nobody_elses(nomad):
    async with bench("a") as it, bench("a-1") as other:
        kept, stray = await it.submit(":", memory_mb=4096), await it.start()
        await other.submit(":", memory_mb=4096)
        await it.detach()
        del it.application.handles[stray.id]
        await it.attach()
        await until(lambda: jobs(nomad) == {"autoscaler-a~1", "autoscaler-a-1~1"})
        assert kept.exit is None
        await it.session.finish(Outcome.KILLED)
        assert jobs(nomad) == {"autoscaler-a-1~1"}
        assert [each["Path"] for each in nomad.api("vars")] == ["autoscaler/a-1"]


@synchronous
async def test_cleanup_spares_a_renewed_application_and_a_removed_one_stays_removed(nomad):
    async with bench() as it:
        handle = await it.start()
        [seen] = await it.driver.applications()
        assert (seen.id, seen.pool, seen.containers, seen.liveness.lease) == (it.application.id, "bench", 1, 1)
        await it.session.renew()
        assert not await it.driver.remove_application(seen)
        assert len(jobs(nomad)) == 1

        await it.detach()
        assert await it.driver.remove_application(*await it.driver.applications())
        await it.attach()
        assert (handle.exit.status, it.application.outcome) == (ExitStatus.APPLICATION_ENDED, Outcome.KILLED)
        assert nomad.api("jobs") == nomad.api("vars") == []


@synchronous
async def test_cleanup_finds_jobs_that_have_lost_their_mark(nomad):
    async with bench() as it:
        await it.submit(":", memory_mb=4096)
        nomad.api(f"var/autoscaler/{it.application.id}", method="DELETE")
        [seen] = await it.driver.applications()
        assert (seen.pool, seen.liveness) == ("bench", LivenessLease(0, 0))
        assert await it.driver.remove_application(seen)
        assert not jobs(nomad)
