"""Numerical libraries' thread counts follow `cores`, where a profile names it."""

import os

import pytest
from google.protobuf.struct_pb2 import Struct

from autoscaler import Executor, Pool, Profile
from autoscaler.config.inheritance import resolve
from autoscaler.config.profile import PROFILE_KEYS, ResolvedProfile
from autoscaler.rpc.control_messages import decode_definitions, encode_definitions
from tests.core.harness import Harness


def threads(pool):
    return pool.requests[-1].launch.env.get("OMP_NUM_THREADS")


@pytest.mark.parametrize(("cores", "expected"), [(None, None), (1, "1"), (0.5, "1"), (2.5, "2"), (8, "8")])
def test_they_follow_named_cores_across_a_restart_and_an_update(cores, expected):
    pool = Harness(cores=cores)
    pool.restart()
    pool.scale(1)
    assert threads(pool) == expected
    sent = decode_definitions(encode_definitions(resolve({"etl": Profile(["work"], cores=cores)})))
    assert sent["etl"].spec.threads == (expected and int(expected))


def test_a_derived_profile_inherits_or_drops_them():
    pool = Harness(cores=1)
    pool.apply("same=1,etl+(memory=1GiB)")
    assert threads(pool) == "1"
    pool.apply("free=1,etl-(cores)")
    assert threads(pool) is None


def test_a_client_that_sends_every_key_has_not_named_cores():
    defaults = {key: getattr(ResolvedProfile(), key) for key in PROFILE_KEYS} | {"command": ["work"]}
    table = Struct()
    table.update(
        {key: list(each) if isinstance(each, tuple) else each for key, each in defaults.items() if each is not None}
    )
    assert decode_definitions({"etl": table})["etl"].spec.threads is None


def test_what_the_user_has_set_stays(processes, monkeypatch):
    monkeypatch.setenv("MKL_NUM_THREADS", "5")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    lines, show = [], ["sh", "-c", "echo $OMP_NUM_THREADS $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS"]
    profile = Profile(show, workers=1, cores=3, env={"OPENBLAS_NUM_THREADS": "7"})
    with Pool({"etl": profile}, on_output=lambda line: lines.append(line.text)) as pool:
        pool.wait_done()
    with Executor(1) as executor:
        assert executor.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"
    assert lines == ["3 5 7"]
