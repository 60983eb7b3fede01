"""What has been released must keep working. See docs/reference/compatibility.md."""

import pytest

from autoscaler.api.pool_file import read_pool_file
from autoscaler.plugins.settings import read_manager
from tests.compatibility import baseline, surface


@pytest.mark.parametrize("part", baseline.PARTS)
def test_the_surface_is_as_recorded(part):
    old, new = baseline.recorded(part), baseline.PARTS[part]()
    broken = baseline.breaks(old, new)
    assert not broken, "\n  ".join(["These would break users; keep the old beside the new:", *broken])
    added = baseline.unrecorded(old, new)
    assert not added, "\n  ".join(["Record these with `make release-baseline`, once they are final:", *added])


def test_every_command_that_prints_json_has_its_keys_recorded():
    commands = [name.removesuffix(" --json") for name in surface.commands() if name.endswith(" --json")]
    missing = [name for name in commands if f"{name} $" not in baseline.recorded("json_output")]
    assert commands
    assert not missing, "run these in json_output.py, then `make release-baseline`"


def test_a_pool_file_of_the_first_release_is_read():
    file = read_pool_file(baseline.RELEASED.with_name("format_1") / "pool.toml")
    manager = read_manager(file.manager)
    assert (file.name, file.profiles["etl"].memory, manager.lease) == ("nightly", 1536, 300)
    assert manager.backend.options["volumes"] == [{"source": "data", "destination": "/data", "read_only": True}]


def released(profile, workers=1, *, ttl=None): ...


async def awaited(profile, workers=1, *, ttl=None): ...


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda profile, workers=1: None, "scale ttl: removed"),
        (lambda name, workers=1, *, ttl=None: None, "scale profile: removed"),
        (lambda profile, workers=2, *, ttl=None: None, "scale workers: default was 1, and is 2"),
        (lambda profile, ttl=None, workers=1: None, "scale workers: position was 1, and is 2"),
        (lambda profile, *, workers=1, ttl=None: None, "scale workers: position was 1, and is gone"),
        (lambda profile, /, workers=1, *, ttl=None: None, "scale profile: keyword was True, and is gone"),
        (lambda profile, workers, *, ttl=None: None, "scale workers: newly required"),
        (lambda profile, workers=1, *, ttl=None, zone: None, "scale zone: newly required"),
        (awaited, "scale: kind was function, and is async"),
    ],
)
def test_an_incompatible_signature_is_a_break(changed, complaint):
    assert complaint in baseline.breaks(surface._function("scale", released), surface._function("scale", changed))


@pytest.mark.parametrize(
    "changed",
    [
        lambda profile, workers=1, *, ttl=None, zone=None: None,
        lambda profile="etl", workers=1, *, ttl=None: None,
        lambda profile, workers=1, ttl=None: None,
    ],
)
def test_a_wider_signature_only_needs_recording(changed):
    old, new = surface._function("scale", released), surface._function("scale", changed)
    assert not baseline.breaks(old, new)
    assert baseline.unrecorded(old, new)
