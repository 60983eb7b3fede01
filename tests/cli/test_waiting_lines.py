import io
from types import SimpleNamespace

from autoscaler.cli.render.live import PlainDisplay
from autoscaler.model.status import ProfileStatus


def lines_for(*ticks):
    profiles = (ProfileStatus("w", 1, 0, 64, 64, {state: 1}, waiting_for=f"w-0: {why}") for state, why in ticks)
    stream = io.StringIO()
    display = PlainDisplay(lambda: SimpleNamespace(profiles={"w": next(profiles)}), stream)
    for _ in ticks:
        display._tick()
    return stream.getvalue().splitlines()


def test_a_pending_worker_is_reported_once():
    assert lines_for(("pending", "room"), ("pending", "more room")) == ["waiting: w-0: room"]


def test_each_persistent_reason_of_a_starting_worker_is_reported_once():
    pulls = [("starting", "ErrImagePull: no such image"), ("starting", "ImagePullBackOff")] * 4
    assert lines_for(("starting", "its command to start"), *pulls) == [
        "waiting: w-0: ErrImagePull: no such image",
        "waiting: w-0: ImagePullBackOff",
    ]
