"""Which nodes a constraint allows, and what is refused when a profile is defined."""

import dataclasses

import pytest

from autoscaler.config.constraints import matches
from autoscaler.config.profile import Profile
from autoscaler.model.errors import InvalidInput, Reason, Refused
from autoscaler.model.protocol import Node
from tests.core.stage import ELASTIC, Stage

NODE = Node("n1", labels={"disk": "ssd"}, hostname="Web-1", role="worker", ip="10.1.2.3")


@pytest.mark.parametrize(
    ("key", "same", "other"),
    [
        ("node.id", "n1", "n2"),
        ("node.hostname", "web-1", "web-2"),
        ("node.role", "worker", "manager"),
        ("node.ip", "10.1.2.3", "10.1.2.4"),
        ("node.ip", "10.1.0.0/16", "10.2.0.0/16"),
        ("node.ip", "0.0.0.0/0", "::/0"),
        ("node.labels.disk", "'ssd'", "SSD"),
    ],
)
def test_each_key_works_with_both_operators(key, same, other):
    texts = [f"{key} == {same}", f"{key}!={other}", f"{key}=={other}", f"{key} != {same}"]
    assert [matches([text], NODE) for text in texts] == [True, True, False, False]


@pytest.mark.parametrize(("key", "value"), [("node.labels.gpu", "a100"), ("node.ip", "10.0.0.0/8")])
def test_what_a_node_lacks_fails_equal_and_passes_unequal(key, value):
    assert [matches([f"{key} {operator} {value}"], Node("bare")) for operator in ("==", "!=")] == [False, True]


def test_every_constraint_must_hold():
    assert not matches(["node.id == n1", "node.role == manager"], NODE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node.hostnam == a", "unknown key.*node.hostname"),
        ("node.labels. == a", "unknown key"),
        ("node.id = a", "not a constraint"),
        ("node.id ==", "not a constraint"),
        ("node.id == ", "not a constraint"),
        ("node.ip == 10.0.0.300", "not an IP address"),
        ("node.id == a && node.role == b", "joins several constraints"),
        ("node.id != a, node.id != b", "joins several constraints"),
    ],
)
def test_a_bad_constraint_is_an_error_when_the_profile_is_defined(text, message):
    with pytest.raises(InvalidInput, match=message):
        Profile(["work"], constraints=[text])


def test_an_overlay_may_set_constraints_but_not_unknown_keys():
    pool = Stage()
    pool.apply("fast=1,etl+(constraints=node.id==b)")
    assert pool.requests[0].launch.constraints == ("node.id==b",)
    with pytest.raises(Refused, match="unknown key"):
        pool.apply("slow=1,etl+(constraints=node.name==b)")


@pytest.mark.parametrize(
    ("key", "value", "capability"),
    [
        ("constraints", "node.id==a", "constraints"),
        ("per_node", "true", "constraints"),
        ("gang", "soft", "placeholders"),
        ("health", "tcp", "ports"),
        ("health", "http", "ports"),
    ],
)
def test_a_missing_capability_is_refused_by_name_however_the_profile_comes(key, value, capability):
    manager = dataclasses.replace(ELASTIC, capabilities=ELASTIC.capabilities - {capability})
    settings, pool = {key: True if value == "true" else value}, Stage(manager=manager)
    for define in (
        lambda: Stage(manager=manager, **settings),
        lambda: pool.update(**settings),
        lambda: pool.apply(f"other=1,etl+({key}={value})"),
    ):
        with pytest.raises((InvalidInput, Refused), match=f"{key}: the test manager lacks .*'{capability}'") as raised:
            define()
        assert raised.value.reason == Reason.UNSUPPORTED
