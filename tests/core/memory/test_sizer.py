import itertools
import math
import pickle
from random import Random

import pytest

from autoscaler import InvalidInput, MemorySizer
from autoscaler.core.memory import ladder


def taught(peaks, initial_mb=1000, cap_mb=100_000):
    sizer = MemorySizer(initial_mb, cap_mb)
    for peak in peaks:
        sizer.observe(peak, 60)
    return sizer


def test_it_starts_at_the_initial_size_and_doubles_to_the_cap():
    sizer = MemorySizer(64, 400)
    assert sizer.recommend() == 64
    assert [sizer.after_oom(size) for size in (64, 128, 256, 400, 999)] == [128, 256, 400, 400, 400]
    assert MemorySizer(999, 400.5).recommend() == 400


def test_ooms_alone_teach_it_until_a_peak_is_known():
    sizer = MemorySizer(64, 4000)
    sizer.after_oom(sizer.after_oom(64))
    sizer.observe(0, 60)
    assert sizer.recommend() == 256
    sizer.observe(150, 60)
    assert 150 < sizer.recommend() < 256


def test_the_margin_shrinks_with_experience():
    first, fifth, hundredth = (taught([500] * count).recommend() for count in (1, 5, 100))
    assert 750 > first > fifth > hundredth >= 500


def test_rare_large_tasks_get_a_second_attempt_that_fits():
    random = Random(0)
    sizer = taught(4000 if random.random() < 0.1 else 400 for _ in range(300))
    assert 400 <= sizer.recommend() < 440
    assert 4000 <= sizer.after_oom(sizer.recommend()) < 4400


def test_rare_large_tasks_set_the_size_if_they_take_most_of_the_time():
    random, sizer = Random(0), MemorySizer(1000, 100_000)
    for _ in range(300):
        sizer.observe(*((800, 1000) if random.random() < 0.2 else (400, 1)))
    assert sizer.recommend() >= 800


@pytest.mark.parametrize(("before", "after"), [(4000, 400), (400, 4000)])
def test_it_follows_a_change(before, after):
    assert after <= taught([before] * 600 + [after] * 40).recommend() < after * 1.1


def test_its_history_is_bounded():
    assert len(pickle.dumps(taught([500.5] * 3000))) < 1.1 * len(pickle.dumps(taught([500.5] * 600)))


@pytest.mark.parametrize("seed", range(10))
def test_any_task_reaches_its_size_or_the_cap_in_few_whole_steps(seed):
    random, cap_mb = Random(seed), 10 ** (seed + 1)
    sizer = MemorySizer(0.5, cap_mb)
    for _ in range(80):
        peak, sizes = 10 ** random.uniform(-3, 12), [sizer.recommend()]
        while sizes[-1] < min(peak, cap_mb):
            sizes.append(sizer.after_oom(sizes[-1]))
            assert sizes[-1] > sizes[-2]
        assert len(sizes) < 60
        assert all(type(size) is int and 1 <= size <= cap_mb for size in sizes)
        sizer.observe(peak, random.choice((0, 1e-9, 1, 1e15)))


@pytest.mark.parametrize("seed", range(20))
def test_no_other_ladder_costs_less(seed):
    random = Random(seed)
    sizes = sorted((random.uniform(1, 50) for _ in range(8)), reverse=True)
    *weights, whole = itertools.accumulate(random.expovariate(1) ** 3 for _ in range(9))
    above = dict(zip(sizes, weights, strict=True))

    def cost(rungs):
        reaching = [whole, *(above[rung] for rung in rungs)]
        return sum(size * weight for size, weight in zip((*rungs, 4 * sizes[0]), reaching, strict=True))

    ladders = ((*lower, sizes[0]) for count in range(8) for lower in itertools.combinations(sizes[:0:-1], count))
    rungs, least = ladder._cheapest_ladder(list(above.items()), whole)
    assert least == pytest.approx(cost(rungs))
    assert least == pytest.approx(min(map(cost, ladders)))


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, 10**400, "64", None, True])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("initial_mb", lambda _, bad: MemorySizer(bad, 100)),
        ("cap_mb", lambda _, bad: MemorySizer(100, bad)),
        ("size_mb", lambda sizer, bad: sizer.after_oom(bad)),
        ("peak_mb", lambda sizer, bad: sizer.observe(bad, 1)),
        ("seconds", lambda sizer, bad: sizer.observe(1, bad)),
    ],
)
def test_a_bad_number_is_refused_by_name_and_changes_nothing(name, call, bad):
    sizer = MemorySizer(64, 400)
    with pytest.raises(InvalidInput, match=f"^{name}: must be a number of"):
        call(sizer, bad)
    assert sizer.recommend() == 64


@pytest.mark.parametrize(("initial_mb", "cap_mb"), [(0, 100), (1, 0), (1, 0.5)])
def test_a_size_of_nothing_is_refused(initial_mb, cap_mb):
    with pytest.raises(InvalidInput, match="_mb: must be"):
        MemorySizer(initial_mb, cap_mb)
