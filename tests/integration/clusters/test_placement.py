"""Per-node profiles, updates, gangs, and workers that cannot be placed, through `Pool`."""

import re
import secrets

import pytest

from autoscaler import Pool, Profile
from tests.integration.clusters.lab import PATIENCE, Container, Feature
from tests.integration.clusters.trial import eventually
from tests.support.workers import python

RECORD_START = """
name = " ".join(os.environ["AUTOSCALER_" + key] for key in ("WORKER_ID", "ATTEMPT", "NODE"))
open(os.path.join(sys.argv[1], name), "x")
time.sleep(3600)
"""


class Scenario:
    """Builds pools whose workers each create a file on starting, so that a test need not trust the pool's status."""

    def __init__(self, lab):
        self.lab, self.name = lab, f"pool-{secrets.token_hex(4)}"
        self._folder = lab.shared / self.name
        self._folder.mkdir()

    def profile(self, **settings):
        return Profile(**self.lab.profile([*python(RECORD_START), str(self._folder)], **settings))

    def pool(self, **profiles):
        return Pool(profiles, name=self.name, manager=self.lab.table)

    def starts(self, profile):
        """Returns the attempt number and the node of each start of the profile's workers."""
        return sorted(tuple(file.name.split()[1:]) for file in self._folder.glob(f"{profile}-*"))

    def containers(self):
        return self.lab.containers(self.name)


@pytest.fixture
def scenario(lab):
    scenario = Scenario(lab)
    yield scenario
    eventually(lambda: lab.leftovers(scenario.name), [])


def test_a_per_node_profile_has_one_worker_on_each_node_that_matches(lab, scenario):
    chosen = lab.nodes[-1]
    with scenario.pool(
        agent=scenario.profile(per_node=True),
        picky=scenario.profile(per_node=True, constraints=[f"node.id == {chosen}"]),
    ) as pool:
        pool.wait_ready(timeout=PATIENCE)
        eventually(lambda: scenario.starts("agent"), sorted(("1", node) for node in lab.nodes))
        eventually(lambda: scenario.starts("picky"), [("1", chosen)])
        assert sorted(scenario.containers().values()) == sorted(
            Container(n, lab.small_mb) for n in (*lab.nodes, chosen)
        )


def test_an_update_moves_workers_and_keeps_the_old_ones_until_the_new_can_start(lab, scenario):
    def on(node, **settings):
        return scenario.profile(constraints=[lab.only(node)], **settings)

    def stopped():
        return [each.worker for each in pool.events(follow=False) if each.kind == "stopping" and each.profile == "web"]

    old, new = lab.nodes
    with scenario.pool(web=on(old, workers=2), blocker=on(new, workers=1, memory=f"{lab.node_mb}MiB")) as pool:
        pool.wait_ready(timeout=PATIENCE)
        eventually(lambda: scenario.starts("web"), 2 * [("1", old)])
        before = scenario.containers()
        pool.update({"web": on(new)})
        eventually(lambda: lab.pending(scenario.name), 2)
        assert scenario.containers() == before
        # A cluster still lists a container that it is stopping.
        assert stopped() == []
        pool.scale("blocker", 0)
        pool.wait_ready("web", PATIENCE)
        eventually(lambda: len(stopped()), 2)
        eventually(lambda: list(scenario.containers().values()), 2 * [Container(new, lab.small_mb)])
        eventually(lambda: scenario.starts("web"), 2 * [("1", old)] + 2 * [("2", new)])


def test_a_gang_holds_its_room_and_starts_only_when_all_of_it_is_there(lab, scenario):
    half, size = f"{lab.node_mb // 2}MiB", 2 * len(lab.nodes)
    with scenario.pool(blocker=scenario.profile(memory=half), gang=scenario.profile(memory=half, gang="hard")) as pool:
        pool.scale("blocker", 1)
        pool.wait_ready("blocker", PATIENCE)
        (blocker,) = scenario.containers()
        pool.scale("gang", size)
        eventually(lambda: (len(scenario.containers()), lab.pending(scenario.name)), (size, 1))
        held = scenario.containers().keys() - {blocker}
        assert (pool.status().profiles["gang"].gang, scenario.starts("gang")) == ("reserving", [])
        pool.scale("blocker", 0)
        pool.wait_ready("gang", PATIENCE)
        eventually(lambda: scenario.starts("gang"), sorted(2 * [("1", node) for node in lab.nodes]))
        assert held < {worker.native_id for worker in pool.status().profiles["gang"].workers}


def test_a_hard_gang_that_cannot_form_gives_everything_back(lab, scenario):
    gang = scenario.profile(memory=f"{lab.node_mb}MiB", gang="hard", gang_timeout="3s")
    with scenario.pool(gang=gang) as pool:
        pool.scale("gang", len(lab.nodes) + 1)
        eventually(lambda: pool.status().profiles["gang"].gang, "failed")
        eventually(lambda: (scenario.containers(), lab.pending(scenario.name)), ({}, 0))
        assert not scenario.starts("gang")


def test_a_container_that_cannot_start_shows_the_clusters_reason_and_holds_up_no_other(lab, scenario):
    keys, reason = lab.unstartable()

    def shows_reason():
        (worker,) = pool.status().profiles["doomed"].workers
        words = f"{worker.waiting_for} {worker.last_exit}"
        return bool(re.search(reason, words)) or words

    with scenario.pool(doomed=scenario.profile(workers=1, **keys), sound=scenario.profile()) as pool:
        eventually(shows_reason, True)
        pool.scale("sound", 1)
        pool.wait_ready("sound", PATIENCE)
        assert not scenario.starts("doomed")


@pytest.mark.needs(Feature.RESOURCES)
def test_workers_wait_for_an_extended_resource(lab, scenario):
    resource = "example.com/dongle"
    with lab.offering(resource, 2), scenario.pool(user=scenario.profile(workers=2, resources={resource: 2})) as pool:
        eventually(
            lambda: (len(scenario.starts("user")), len(scenario.containers()), lab.pending(scenario.name)), (1, 1, 1)
        )
        eventually(lambda: any(resource in each.waiting_for for each in pool.status().profiles["user"].workers), True)
