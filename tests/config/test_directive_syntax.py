import pytest

from autoscaler.config.directive import Directive, OverlayNeeded, parse_directive
from autoscaler.model.errors import InvalidInput
from autoscaler.model.limits import MAX_DIRECTIVE_CHARS


def defined(basis="etl", **overlay):
    return Directive("big", 4, timestamp=7, basis=basis, **overlay)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7.big=4", Directive("big", 4, timestamp=7)),
        ("007.big=0004", Directive("big", 4, timestamp=7)),
        ("7.=4", Directive("baseline", 4, timestamp=7)),
        ("7.baseline()=4", Directive("baseline", 4, timestamp=7)),
        ("7.9_a-b=2147483647", Directive("9_a-b", 2**31 - 1, timestamp=7)),
        (f"7.{'n' * 100}=0", Directive("n" * 100, 0, timestamp=7)),
        ("7.big=4,etl+()", defined()),
        ("7.big=4,+(k=v)", defined("baseline", add=[("k", "v")])),
        ("7.big=4,baseline()-(k)", defined("baseline", remove=["k"])),
        ("7.big=4,my-etl-(a.b, c)", defined("my-etl", remove=["a.b", "c"])),
        ("7.big=4;etl+(a=1,2;b=)", defined(add=[("a", "1,2"), ("b", "")])),
        ("7.big=4,etl+(a=x+y%2C%29%C3%A9)", defined(add=[("a", "x y,)é")])),
        ("7.big=4,etl+(memory=lots)", defined(add=[("memory", "lots")])),
        (" 7 .\tbig = 4 , etl + ( a = 1 , b = 2 )\r\n", defined(add=[("a", "1"), ("b", "2")])),
    ],
)
def test_well_formed_text(text, expected):
    assert Directive.parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "big=4", "-7.big=4", f"{2**63}.big=4", "9" * 5000 + ".big=4", "\u0667.big=4"),
        *("7.big", "7.big=", "7.big=-1", "7.big=1.5", "7.big=2147483648", "7.big=4,", "7.big=4,etl"),
        *("7.b g=4", "7.bïg=4", "7.-big=4", "7.big-=4", f"7.{'n' * 101}=4", f"7.big=4,{'n' * 101}+()"),
        *("7.big=4,etl+(a=1,)", "7.big=4;etl-(a;)", "7.big=4,etl-(a;b)", "7.big=4,etl+(a)", "7.big=4,etl-(a=1)"),
        *("7.big=4,etl+(a..b=1)", "7.big=4,etl+(=1)", "7.big=4,etl+(a=))", "7.big=4,etl+(a=5%)", "7.big=4,etl+(a=1"),
        "7.big=4,etl+(a=1)-(b)",
        None,
    ],
    ids=lambda text: repr(text)[:30],
)
def test_malformed_text_is_refused(text):
    with pytest.raises(InvalidInput):
        Directive.parse(text)


def test_a_pool_accepts_text_without_a_timestamp():
    assert parse_directive("big=4") == Directive("big", 4)


@pytest.mark.parametrize("overlay", ["a=1,b=2", "a=1\r\nb=2\r\n", "a=1,\n  b=2\n"])
def test_a_placeholder_takes_its_overlay_from_elsewhere(overlay):
    with pytest.raises(OverlayNeeded):
        Directive.parse("7.big=4,etl+(...)")
    assert Directive.parse("7.big=4,etl+(...)", overlay) == defined(add=[("a", "1"), ("b", "2")])


def test_overlong_text_is_refused():
    with pytest.raises(InvalidInput, match="limit"):
        Directive.parse(f"7.big=4,etl+(a={'x' * MAX_DIRECTIVE_CHARS})")


@pytest.mark.parametrize("text", ["7.big=4,etl+(env.K=hunter2", "7.big=4,etl+(env.K=hunter2%)"])
def test_errors_do_not_show_environment_values(text):
    with pytest.raises(InvalidInput) as caught:
        Directive.parse(text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("fields", [{"add": [("a", "1")]}, {"ttl": 0}, {"timestamp": 1.5}, {"remove": "a"}])
def test_a_directive_is_checked_when_it_is_made(fields):
    with pytest.raises(InvalidInput, match=r"^(basis|ttl|timestamp|remove): "):
        Directive("big", 1, **fields)
