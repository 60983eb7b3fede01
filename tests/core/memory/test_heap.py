"""OOMs that a runtime reports: growth, a heap that is fixed, and the sizes in `env_template`."""

import pytest

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.managers.launch import environment
from autoscaler.model.errors import InvalidInput
from autoscaler.model.protocol import ManagerInfo
from tests.core.harness import Harness
from tests.core.memory.test_in_place import grow, pool_of_one

JVM = 'Exception in thread "main" java.lang.OutOfMemoryError: Java heap space\n'
NODE = "FATAL ERROR: Reached heap limit Allocation failed - JavaScript heap out of memory\n"
FOLLOWS = ["java", "-Xmx{heap_mb}m"]
TO_THE_CAP = [256, 512, 1024, 2048, 4096, 8192, 16384]


def climb(peak_mb, words=JVM, **settings):
    """Runs a worker out of memory until it fails for good. `peak_mb` gives its peak at each size."""
    pool = Harness(workers=1, **{"max_memory": 16384, "max_failures": 1, **settings})
    while pool.states != {"failed": 1}:
        pool.run(0, 1, stderr_tail=words, peak_mb=peak_mb(pool.sizes[-1]))
        pool.restart()
    return pool


@pytest.mark.parametrize(
    ("status", "settings", "cause"),
    [
        (1, {}, "out_of_memory"),
        (0, {}, "completed"),
        (1, {"oom_patterns": []}, "crashed"),
        (1, {"oom_patterns": ["arena"]}, "crashed"),
        (1, {"oom_patterns": ["heap space"]}, "out_of_memory"),
    ],
)
def test_last_words_count_only_with_a_failed_exit(status, settings, cause):
    pool = Harness(workers=1, **settings)
    pool.run(0, status, stderr_tail=JVM, out_of_memory=False)
    assert [each.cause for each in pool.events if each.kind == "exited"] == [cause]
    assert pool.sizes[-1] == (512 if cause == "out_of_memory" else 256)


@pytest.mark.parametrize("peak_mb", [0, 100])
@pytest.mark.parametrize(
    ("settings", "words", "limit"),
    [
        ({"command": ["java", "-Xmx64m"]}, JVM, "-Xmx64m"),
        ({"command": ["java", "-Xmx64m"], "oom_patterns": ["heap space"]}, JVM, "-Xmx64m"),
        ({"env": {"JAVA_TOOL_OPTIONS": "-Xmx1g"}}, JVM, "-Xmx1g"),
        ({"env": {"NODE_OPTIONS": "--max-old-space-size=64"}}, NODE, "--max-old-space-size=64"),
        ({"command": ["sh", "-c", "ulimit -v 200000; work"]}, "MemoryError", "ulimit -v 200000"),
    ],
)
def test_a_limit_in_the_profile_stops_the_climb_after_one_growth(settings, words, limit, peak_mb):
    pool = climb(lambda _: peak_mb, words, max_failures=3, **settings)
    assert pool.sizes == [256, 512, 512, 512]
    assert f"fixed by {limit};" in pool.events[-1].message and "{heap_mb}" in pool.events[-1].message


def test_a_literal_limit_that_overrides_the_placeholder_is_named():
    settings = {"command": ["java", "-Xmx64m", "Main"], "env_template": {"JAVA_TOOL_OPTIONS": "-Xmx{heap_mb}m"}}
    assert "seems fixed by -Xmx64m;" in climb(lambda _: 100, max_failures=2, **settings).events[-1].message


@pytest.mark.parametrize(("peak_mb", "last_mb"), [(100, 2048), (10, 4096)])
def test_a_limit_in_a_script_shows_as_a_peak_that_does_not_rise(peak_mb, last_mb):
    pool = climb(lambda size_mb: peak_mb + size_mb % 3, max_failures=2)
    assert pool.sizes[-3:] == [last_mb // 2, last_mb, last_mb]
    assert "heap seems fixed; use -Xmx{heap_mb}m" in pool.events[-1].message


@pytest.mark.parametrize(
    ("settings", "peak_mb"),
    [
        ({"command": FOLLOWS}, lambda _: 40),
        ({"env_template": {"JAVA_TOOL_OPTIONS": "-Xmx{heap_mb}m"}}, lambda _: 40),
        ({"command": ["sh", "-c", "java -Xmx${AUTOSCALER_MEMORY_MB}m"]}, lambda _: 40),
        ({}, lambda size_mb: 40 + max(size_mb // 4, 126)),
        ({"command": ["launcher", "-Xmx64m"]}, lambda size_mb: size_mb // 2),
    ],
)
def test_a_heap_that_follows_the_size_climbs_to_the_cap(settings, peak_mb):
    pool = climb(peak_mb, **settings)
    assert pool.sizes == TO_THE_CAP
    assert pool.events[-1].message.endswith("which is its cap; raise max_memory")


def test_with_no_peaks_and_no_limit_in_sight_the_cap_names_both_remedies():
    pool = climb(lambda _: 0, env={"NODE_OPTIONS": "--max-old-space-size=64"})
    assert pool.sizes == TO_THE_CAP
    assert pool.events[-1].message.endswith("raise max_memory, or if its heap is fixed, set that from {heap_mb}")


def test_one_large_allocation_is_given_the_chance_to_fit():
    assert climb(lambda _: 50, "Error: cannot allocate vector of size 9.0 Gb").sizes == TO_THE_CAP
    hopeless = climb(lambda _: 50, "Error: cannot allocate vector of size 900.0 Gb")
    assert hopeless.sizes[-1] == 2048 and "asked for 900GiB at once" in hopeless.events[-1].message


def test_a_bare_memory_error_may_be_one_large_allocation_unless_memory_was_filled():
    assert climb(lambda _: 12, "MemoryError").sizes == TO_THE_CAP
    assert climb(lambda _: 200, "MemoryError").sizes[-1] == 2048


def test_a_fixed_heap_teaches_no_larger_size():
    pool = climb(lambda _: 100, learn_memory=True)
    assert pool.status().memory_mb == 256


def test_a_size_that_the_heap_needed_is_learnt_though_the_peak_is_far_below_it():
    pool = Harness(workers=1, learn_memory=True)
    for peak_mb in (100, 160):
        pool.run(0, 1, stderr_tail=JVM, peak_mb=peak_mb)
    pool.run(0, 0, peak_mb=250)
    assert pool.status().memory_mb == 1024


def test_a_container_that_grew_to_the_cap_in_place_is_restarted_with_a_heap_of_that_size():
    pool = pool_of_one(command=FOLLOWS, max_memory=512, max_failures=1)
    pool.observe(grow(pool, 512))
    pool.restart()
    pool.end(0, 1, stderr_tail=JVM, peak_mb=300)
    assert pool.sizes == [256, 512]
    pool.run(0, 1, stderr_tail=JVM, peak_mb=500)
    assert pool.states == {"failed": 1}


def test_a_template_follows_each_workers_size_and_env_stays_literal():
    pool = Harness(
        manager=ManagerInfo("test", increment_mb=100),
        workers=2,
        env={"A": "{heap_mb}"},
        env_template={"B": "{heap_mb} of {memory_mb} {other}"},
    )
    pool.run(1, 137)
    # A manager from before `env_template` passes `env` on as it is.
    sent = [(each.launch.env["A"], each.launch.env["B"]) for each in pool.requests]
    assert sent == [("{heap_mb}", "240 of 300 {other}")] * 2 + [("{heap_mb}", "480 of 600 {other}")]
    granted = environment(pool.request(0), 1000, "a")
    assert (granted["A"], granted["B"]) == ("{heap_mb}", "800 of 1000 {other}")


def test_a_variable_is_in_one_table_only_and_a_derived_profile_may_move_it():
    profiles = {
        "a": Profile(["work"], env={"X": "1", "Y": "2"}),
        "b": Profile(basis="a", env_template={"X": "{heap_mb}"}),
        "c": Profile(basis="b", env={"X": "3"}),
    }
    assert [(each.spec.env, each.spec.env_template) for each in resolve(profiles).values()] == [
        ({"X": "1", "Y": "2"}, {}),
        ({"Y": "2"}, {"X": "{heap_mb}"}),
        ({"X": "3", "Y": "2"}, {}),
    ]
    with pytest.raises(InvalidInput, match="env_template: 'X' is in env too"):
        resolve({"a": Profile(["work"], env={"X": "1"}, env_template={"X": "2"})})
