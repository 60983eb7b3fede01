"""Per-node profiles, updates, gangs, and workers that cannot be placed, through `Pool`."""

import re
import secrets

import pytest

from autoscaler import Pool, Profile
from tests.integration.clusters.lab import PATIENCE, Container, Feature
from tests.integration.clusters.trial import eventually
from tests.support.workers import python

SIGN_IN = """
name = " ".join(os.environ["AUTOSCALER_" + key] for key in ("WORKER_ID", "ATTEMPT", "NODE"))
open(os.path.join(sys.argv[1], name), "x")
time.sleep(3600)
"""


class Scene:
    """Each worker that starts leaves a file, so that the test need not take the pool's word."""

    def __init__(self, lab):
        self.lab, self.name = lab, f"pool-{secrets.token_hex(4)}"
        self._folder = lab.shared / self.name
        self._folder.mkdir()

    def profile(self, **settings):
        return Profile(**self.lab.profile([*python(SIGN_IN), str(self._folder)], **settings))

    def pool(self, **profiles):
        return Pool(profiles, name=self.name, manager=self.lab.table)

    def starts(self, profile):
        """The attempt and the node of each."""
        return sorted(tuple(file.name.split()[1:]) for file in self._folder.glob(f"{profile}-*"))

    def containers(self):
        return self.lab.containers(self.name)


@pytest.fixture
def scene(lab):
    scene = Scene(lab)
    yield scene
    eventually(lambda: lab.leftovers(scene.name), [])


def test_a_per_node_profile_has_one_worker_on_each_node_that_matches(lab, scene):
    chosen = lab.nodes[-1]
    with scene.pool(
        agent=scene.profile(per_node=True), picky=scene.profile(per_node=True, constraints=[f"node.id == {chosen}"])
    ) as pool:
        pool.wait_ready(timeout=PATIENCE)
        eventually(lambda: scene.starts("agent"), sorted(("1", node) for node in lab.nodes))
        eventually(lambda: scene.starts("picky"), [("1", chosen)])
        assert sorted(scene.containers().values()) == sorted(Container(n, lab.small_mb) for n in (*lab.nodes, chosen))


def test_an_update_moves_workers_and_keeps_the_old_ones_until_the_new_can_start(lab, scene):
    def on(node, **settings):
        return scene.profile(constraints=[lab.only(node)], **settings)

    def stopped():
        return [each.worker for each in pool.events(follow=False) if each.kind == "stopping" and each.profile == "web"]

    old, new = lab.nodes
    with scene.pool(web=on(old, workers=2), blocker=on(new, workers=1, memory=f"{lab.node_mb}MiB")) as pool:
        pool.wait_ready(timeout=PATIENCE)
        eventually(lambda: scene.starts("web"), 2 * [("1", old)])
        before = scene.containers()
        pool.update({"web": on(new)})
        eventually(lambda: lab.pending(scene.name), 2)
        assert scene.containers() == before
        # A cluster still lists a container that it is stopping.
        assert stopped() == []
        pool.scale("blocker", 0)
        pool.wait_ready("web", PATIENCE)
        eventually(lambda: len(stopped()), 2)
        eventually(lambda: list(scene.containers().values()), 2 * [Container(new, lab.small_mb)])
        eventually(lambda: scene.starts("web"), 2 * [("1", old)] + 2 * [("2", new)])


def test_a_gang_holds_its_room_and_starts_only_when_all_of_it_is_there(lab, scene):
    half, size = f"{lab.node_mb // 2}MiB", 2 * len(lab.nodes)
    with scene.pool(blocker=scene.profile(memory=half), gang=scene.profile(memory=half, gang="hard")) as pool:
        pool.scale("blocker", 1)
        pool.wait_ready("blocker", PATIENCE)
        (blocker,) = scene.containers()
        pool.scale("gang", size)
        eventually(lambda: (len(scene.containers()), lab.pending(scene.name)), (size, 1))
        held = scene.containers().keys() - {blocker}
        assert (pool.status().profiles["gang"].gang, scene.starts("gang")) == ("reserving", [])
        pool.scale("blocker", 0)
        pool.wait_ready("gang", PATIENCE)
        eventually(lambda: scene.starts("gang"), sorted(2 * [("1", node) for node in lab.nodes]))
        assert held < {worker.native_id for worker in pool.status().profiles["gang"].workers}


def test_a_hard_gang_that_cannot_form_gives_everything_back(lab, scene):
    gang = scene.profile(memory=f"{lab.node_mb}MiB", gang="hard", gang_timeout="3s")
    with scene.pool(gang=gang) as pool:
        pool.scale("gang", len(lab.nodes) + 1)
        eventually(lambda: pool.status().profiles["gang"].gang, "failed")
        eventually(lambda: (scene.containers(), lab.pending(scene.name)), ({}, 0))
        assert not scene.starts("gang")


def test_a_container_that_cannot_start_shows_the_clusters_reason_and_holds_up_no_other(lab, scene):
    keys, reason = lab.unstartable()

    def told():
        (worker,) = pool.status().profiles["doomed"].workers
        words = f"{worker.waiting_for} {worker.last_exit}"
        return bool(re.search(reason, words)) or words

    with scene.pool(doomed=scene.profile(workers=1, **keys), sound=scene.profile()) as pool:
        eventually(told, True)
        pool.scale("sound", 1)
        pool.wait_ready("sound", PATIENCE)
        assert not scene.starts("doomed")


@pytest.mark.needs(Feature.RESOURCES)
def test_workers_wait_for_an_extended_resource(lab, scene):
    resource = "example.com/dongle"
    with lab.offering(resource, 2), scene.pool(user=scene.profile(workers=2, resources={resource: 2})) as pool:
        eventually(lambda: (len(scene.starts("user")), len(scene.containers()), lab.pending(scene.name)), (1, 1, 1))
        eventually(lambda: any(resource in each.waiting_for for each in pool.status().profiles["user"].workers), True)
