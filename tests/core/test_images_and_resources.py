import pytest

from autoscaler.config.directive import misspelling_warnings, with_overlay
from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import Profile, ResolvedProfile
from autoscaler.model.errors import InvalidInput, Refused
from autoscaler.model.protocol import Capability, ManagerInfo
from autoscaler.rpc.control_messages import decode_definitions, encode_definitions
from tests.core.stage import Stage, serving

GPU = "nvidia.com/gpu"


@pytest.mark.parametrize("written", [{GPU: 2, "a/b": 1}, {GPU: "2", "a/b": 1.0}, f" {GPU} = 2, a/b=1, "])
def test_resources_are_read_as_people_write_them(written):
    assert Profile(resources=written).resources == {GPU: 2, "a/b": 1}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"resources": {GPU: 0.5}}, "not a whole number"),
        ({"resources": {GPU: -1}}, "not a whole number"),
        ({"resources": GPU}, "not a whole number"),
        ({"resources": {"nvidia": {"com/gpu": 1}}}, "in quotes"),
        ({"resources": {"memory": 1}}, "cores or memory"),
        ({"resources": {"${x}": 1}}, "not a resource's name"),
        ({"resources": [GPU]}, "must be a table"),
        ({"resources": {f"r{number}": 1 for number in range(33)}}, "limit of 32"),
        ({"image": "python 3"}, "not an image's name"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        Profile(**settings)


def test_they_are_inherited_and_cross_the_wire_and_0_drops_a_resource():
    base = Profile("work", image=" python:3 ", resources={GPU: 1, "a/b": 2})
    definitions = resolve({"base": base, "plain": Profile(basis="base", resources={GPU: 0})})
    assert (definitions["plain"].spec.image, definitions["plain"].spec.resources) == ("python:3", {"a/b": 2})
    assert decode_definitions(encode_definitions(definitions)) == definitions


def test_an_overlay_sets_and_removes_them():
    basis = ResolvedProfile(("work",), image="old", resources={"a/b": 1})
    spec = with_overlay(basis, [("image", "new"), (f"resources.{GPU}", "2")], ["resources.a/b"], "big")
    assert (spec.image, spec.resources, spec.properties) == ("new", {GPU: 2}, {})
    assert with_overlay(basis, [], ["image", "resources"], "big") == ResolvedProfile(("work",))
    assert not misspelling_warnings([f"resources.{GPU}"])
    assert f"did you mean 'resources.{GPU}'" in misspelling_warnings([f"resource.{GPU}"])[0]


def test_a_manager_that_runs_only_images_refuses_a_profile_with_none():
    manager = ManagerInfo("pods", capabilities=frozenset({Capability.IMAGES, Capability.IMAGES_ONLY}))
    refusal = r"etl\.image: the pods manager needs an image"
    with pytest.raises(InvalidInput, match=refusal):
        Stage(manager=manager)
    pool = Stage(manager=manager, image="python:3")
    with pytest.raises(Refused, match=refusal):
        pool.update(image="")


@pytest.mark.parametrize(("key", "value"), [("image", "python:3"), ("resources", {GPU: 1})])
class TestEachKey:
    def test_a_change_is_rolled_out_across_restarts(self, key, value):
        pool = serving(2, crashing=True)
        pool.update(**{key: value})
        assert [getattr(each.launch, key) for each in pool.converge().existing()] == [value, value]

    def test_a_manager_without_the_capability_refuses_it_by_name(self, key, value):
        pool = Stage(manager=ManagerInfo("plain"))
        with pytest.raises(Refused, match=rf"etl\.{key}: the plain manager lacks the capability"):
            pool.update(**{key: value})
