import pytest

from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile
from autoscaler.config.units import format_duration, format_size, parse_duration, parse_size
from autoscaler.model import limits
from autoscaler.model.errors import InvalidInput


def test_a_profile_inherits_all_but_workers_through_its_bases():
    found = resolve(
        {
            "huge": Profile(basis="big", env={"B": "3"}),
            "big": Profile(basis="etl", memory="1GiB"),
            "etl": Profile("python 'my worker.py'", workers=4, memory=256, env={"A": "1", "B": "2"}),
        }
    )
    spec = found["huge"].spec
    assert (spec.command, spec.memory, spec.env) == (("python", "my worker.py"), 1024, {"A": "1", "B": "3"})
    assert [each.workers for each in found.values()] == [0, 0, 4]


def test_the_default_memory_yields_to_a_lower_cap():
    spec = resolve({"a": Profile("x")})["a"].spec
    assert (spec.initial_mb(4096), spec.initial_mb(100)) == (512, 100)


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ({}, "at least one"),
        ({"a b": Profile("x")}, "not a name"),
        ({"a": Profile()}, "profiles.a.command: missing"),
        ({"a": Profile(basis="b"), "b": Profile(basis="a")}, "cycle, a -> b -> a"),
        ({"etl": Profile("x"), "b": Profile(basis="etll")}, "did you mean 'etl'"),
        ({"a": Profile("x", memory="2g", max_memory="1g")}, "profiles.a.memory"),
        ({"a": Profile("x", workers=3, max_workers=2)}, "profiles.a.workers"),
        ({"a": Profile("x", ready_after=5, start_timeout=5)}, "profiles.a.ready_after"),
        ({"a": Profile(["x" * limits.MAX_LAUNCH_CHARS])}, "limit"),
        (dict.fromkeys("ab", Profile("x", workers=limits.MAX_WORKERS)), "limit"),
        (dict.fromkeys(map(str, range(limits.MAX_PROFILES + 1)), Profile("x")), "limit"),
    ],
)
def test_profiles_that_do_not_fit_together_are_refused(profiles, message):
    with pytest.raises(InvalidInput, match=message):
        resolve(profiles)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("command", []),
        ("command", "echo 'open"),
        ("env", {"A=B": "1"}),
        ("env", {"A": "\0"}),
        ("workers", True),
        ("workers", 1.5),
        ("cores", float("nan")),
        ("memory_factor", 1),
        ("restart", "never"),
        ("oom_exit_codes", [0]),
        ("start_timeout", 0),
    ],
)
def test_a_bad_value_is_refused_by_its_key(key, value):
    with pytest.raises(InvalidInput, match=f"^{key}: "):
        Profile(**{key: value})


@pytest.mark.parametrize(
    "size", [1536, 1536.0, 1535.1, "1536", "1536m", "1536MB", "1536Mi", "1_536 MiB", " 1.5 GiB", "1.5g", "1572864k"]
)
def test_sizes_in_the_usual_spellings(size):
    assert parse_size(size) == 1536


@pytest.mark.parametrize("duration", [90, 90.0, "90", "90s", "1m30s", "1m 30s", "1.5 minutes", "0:01:30", "PT1M30S"])
def test_durations_in_the_usual_spellings(duration):
    assert parse_duration(duration) == 90


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("value", ["", "lots", "5 parsecs", "1m30", -1, True, None, float("inf"), 10**30])
def test_what_is_no_quantity_is_refused(parse, value):
    with pytest.raises(InvalidInput):
        parse(value)


@pytest.mark.parametrize("amount", [1, 400, 1025, 1280, 3661, 65_536, 1024**2])
def test_what_is_printed_can_be_read_back(amount):
    assert parse_size(format_size(amount)) == parse_duration(format_duration(amount)) == amount
