"""Small pool files that would cost much memory or time are refused, and ordinary ones near a limit are not."""

import pytest

from autoscaler import InvalidInput, Profile
from autoscaler.api.pool_file import read_pool_file, resolve_here
from autoscaler.config.toml import parse_toml
from autoscaler.model.errors import Reason

BASE = '[profiles.p0]\ncommand = ["true"]\n'


def lines(template, count):
    return "".join(template.format(n=n, before=n - 1) + "\n" for n in range(1, count + 1))


def chain(length):
    return BASE + lines('[profiles.p{n}]\nbasis = "p{before}"\nenv.V{n} = "x"', length)


def heirs(count):
    return lines('[profiles.p{n}]\nbasis = "p0"', count)


def patterns(profile):
    return f"[profiles.p{profile}]\ncommand = 'true'\noom_patterns = {[f'{profile}x{n}' for n in range(100)]}\n"


TOO_LARGE = {
    "dotted key": ("\n\nk" + ".k" * 30_000 + " = 1", "the key at line 3 is nested more deeply than the limit of 32"),
    "header": ("[k" + ".k" * 100_000 + "]", "limit of 32 levels"),
    "array header": ("[[k" + ".k" * 100_000 + "]]", "limit of 32 levels"),
    "quoted parts": ("k" + """ . "#" .\t'"'""" * 20_000 + " = 1", "limit of 32 levels"),
    "key in an inline table": ("k = { k" + ".k" * 30_000 + " = 1 }", "limit of 32 levels"),
    "key after long strings": ('a = """\n\\""""\nb = \'\'\'"\'\'\'\'\nk' + ".k" * 30_000 + " = 1", "line 4 is nested"),
    "header and key together": ("[k" + ".k" * 19 + "]\nk" + ".k" * 19 + " = 1", "limit of 32 levels"),
    "arrays": ("k = " + "[" * 100_000, "limit of 32 levels"),
    "closed arrays": ("k = " + "[" * 40 + "]" * 40, "limit of 32 levels"),
    "inline tables": ("k = " + "{k=" * 100_000, "limit of 32 levels"),
    "many dotted keys": (lines("k{n}" + ".k" * 30 + "=1", 4000), "limit of 100,000 dots"),
    "long key": (BASE + "env." + "K" * 1001 + " = 1", "'KKK.* longer than the limit of 1,000 characters"),
    "long number": (BASE + "env.K = 0x" + "f" * 5000, "limit of 1000 digits"),
    "command": ('[profiles.a]\ncommand = "' + "x" * 300_000 + '"', "profiles.a: .* limit of 262,144 characters"),
    "chain": (chain(101), "profiles.p101.basis: makes a chain of more than the limit of 100"),
    "inherited arguments": (
        "[profiles.p0]\ncommand = '" + "x " * 10_000 + "'\n" + heirs(300),
        "profiles.p199: .* limit of 2,000,000 arguments, names and values",
    ),
    "inherited text": (BASE + f"env.K = '{'x' * 250_000}'\n" + heirs(300), "limit of 67,108,864 characters"),
    "repeats": (BASE + "oom_patterns = ['(" + "(a|b)" * 90 + "){9999}']", "limit of 5,000 characters"),
    "patterns": ("".join(map(patterns, range(4))), "profiles.p3.oom_patterns: .* limit of 300"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_costly_file_is_refused_by_the_limit_that_it_passes(tmp_path, name):
    content, complaint = TOO_LARGE[name]
    (tmp_path / "pool.toml").write_text(content)
    with pytest.raises(InvalidInput, match=complaint) as refusal:
        read_pool_file(tmp_path / "pool.toml")
    assert refusal.value.reason == Reason.LIMIT_EXCEEDED
    assert len(str(refusal.value)) < 400


def test_inherited_files_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("autoscaler.config.inheritance.MAX_POOL_SHIPMENTS", 3)
    with pytest.raises(InvalidInput, match=r"profiles\.b: .* limit of 3 files and archives"):
        resolve_here({"a": Profile("true", files=["/x"], archives=["/y.zip"]), "b": Profile(basis="a")})


def test_a_chain_at_the_limit_inherits_everything_in_any_order(tmp_path):
    (tmp_path / "pool.toml").write_text(chain(100))
    profiles = dict(reversed(read_pool_file(tmp_path / "pool.toml").profiles.items()))
    assert len(resolve_here(profiles)["p100"].spec.env) == 100
    with pytest.raises(InvalidInput, match="limit of 100 bases"):
        resolve_here({"last": Profile(basis="p100"), **profiles})


@pytest.mark.parametrize("quotes", ['"', "'", '"""', "'''"])
def test_dots_and_brackets_in_text_are_not_nesting(quotes):
    text = "a." * 100 + "[{" * 100
    content = f"# {text}\n'{text}' = {quotes}{text}{quotes}  # it's {text}\n"
    assert parse_toml(content.encode()) == {text: text}


def test_nesting_at_the_limit_is_read():
    value = parse_toml(("k" + ".k" * 31 + " = 1").encode())
    for _ in range(32):
        value = value["k"]
    assert value == 1
