"""The Update call: how profiles are encoded and validated, and how a retry is handled."""

import pytest
from google.protobuf.json_format import ParseDict

from autoscaler import InvalidInput, Profile, Refused
from autoscaler.config.inheritance import resolve
from autoscaler.rpc.control_messages import decode_definitions, encode_definitions
from autoscaler.v1 import control_pb2 as pb
from tests.support.service import Service


def decoded(profiles):
    return decode_definitions(ParseDict({"profiles": profiles}, pb.UpdateRequest()).profiles)


def test_resolved_profiles_arrive_as_they_were_sent():
    base = Profile(["x", "1.0", ""], env={"A": "1"}, min_healthy=0.28, grace=0.25, oom_exit_codes=[], memory="1GiB")
    agent = Profile(basis="base", per_node=True, constraints=["node.labels.zone == a,b"], allocation_timeout="1h")
    definitions = resolve({"base": base, "agent": agent})
    request = pb.UpdateRequest(profiles=encode_definitions(definitions))
    assert decode_definitions(pb.UpdateRequest.FromString(request.SerializeToString()).profiles) == definitions


def test_profiles_can_be_written_as_json_with_a_pool_files_keys():
    spec = decoded({"etl": {"command": ["sleep", 8], "memory": "1GiB", "max_surge": "25%"}})["etl"].spec
    assert (spec.command, spec.memory, spec.max_surge) == (("sleep", "8"), 1024, 0.25)


@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ({}, "at least one"),
        ({"a b": {}}, "is not a name"),
        ({"etl": {"command": "x", "memroy": 1}}, "did you mean 'memory'"),
        ({"etl": {"command": [None]}}, "profiles.etl.command: must be text"),
    ],
)
def test_bad_profiles_are_refused_as_in_a_pool_file(profiles, message):
    with pytest.raises(InvalidInput, match=message):
        decoded(profiles)


def test_an_update_can_be_repeated_with_its_request_id(tmp_path, processes):
    env = dict.fromkeys("ZYXWVUTS", "1")
    profiles = {"new": Profile("true", env=env), "etl": Profile("sleep 601", memory=64)}
    with Service(tmp_path) as service:
        receipts = service.client.update(profiles, request_id="deploy-7")
        assert [receipt.profile for receipt in receipts] == ["new", "etl"]
        service.kill()
        service.start()
        assert service.client.update(profiles, request_id="deploy-7") == receipts
        assert service.client.status().profiles["etl"].version == 2
        with pytest.raises(Refused, match="different request"):
            service.client.update(service.pool_file, request_id="deploy-7")
