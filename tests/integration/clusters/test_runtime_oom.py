"""A program's last words reach the core from a real cluster, though nobody follows its log."""

import sys

import pytest

from autoscaler import Pool, Profile
from tests.integration.clusters.lab import PATIENCE
from tests.integration.clusters.trial import eventually

# Each script needs more than the size in its second argument, and is given its own size in the first.
MEMORY_ERROR = """
import resource, sys
size, too_small = (int(each) << 20 for each in sys.argv[1:])
resource.setrlimit(resource.RLIMIT_DATA, (size, size))
print("loading")
bytes(too_small)
"""
# A pod has neither Go nor Java, so these repeat what tests/integration/runtimes sees those runtimes write.
AFTER_A_LONG_DUMP = r"""
import sys
if sys.argv[1] == sys.argv[2]:
    stack = "\ngoroutine 7 [sleep]:\ntime.Sleep(0x34630b8a000)\n\t/usr/local/go/src/runtime/time.go:363 +0x165\n"
    sys.exit("fatal error: out of memory\n" + stack * 1000)
"""
ON_STDOUT = """
import sys
if sys.argv[1] == sys.argv[2]:
    print("Terminating due to java.lang.OutOfMemoryError: Java heap space")
    sys.exit(3)
"""


@pytest.mark.timeout(420)  # It may start a cluster.
def test_a_runtimes_own_oom_grows_and_finishes(lab, name):
    size = lab.small_mb
    profiles = {
        key: Profile(**lab.profile([sys.executable, "-SIc", script, "{memory_mb}", str(size)], max_failures=1))
        for key, script in {"python": MEMORY_ERROR, "dump": AFTER_A_LONG_DUMP, "stdout": ON_STDOUT}.items()
    }
    with Pool(profiles, name=name, manager=lab.table) as pool:
        for key in profiles:
            pool.scale(key, 1)
        pool.wait_done(timeout=PATIENCE)
        events = [each for each in pool.events(follow=False) if each.kind == "exited"]
    for key, status in {"python": 1, "dump": 1, "stdout": 3}.items():
        exits = [(each.cause, each.exit_status, each.memory_mb) for each in events if each.profile == key]
        assert exits == [("out_of_memory", status, size), ("completed", 0, 2 * size)]
    eventually(lambda: lab.leftovers(name), [])
