import pytest

from autoscaler.managers.nomad.endpoint import find_endpoint
from autoscaler.managers.nomad.options import Options
from autoscaler.model.errors import InvalidInput
from autoscaler.plugins.settings import read_manager


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"datacenters": []}, "one or more datacenters"),
        ({"config": "x"}, "must be a table"),
        ({"config": {"command": "x"}}, "cannot set command"),
        ({"config": {"a": [float("nan")]}}, "finite"),
        ({"volumes": ["data"]}, "list of tables"),
        ({"volumes": [{"source": "data"}]}, "a destination"),
        ({"volumes": [{"source": "a", "destination": "/a", "readonly": True}]}, "read_only"),
    ],
)
def test_a_bad_key(keys, words):
    with pytest.raises(InvalidInput, match=words):
        read_manager({"kind": "nomad", **keys})


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"NOMAD_ADDR": "nomad:4646"}, "NOMAD_ADDR: must be like"),
        ({"NOMAD_ADDR": "http://ann:secret@nomad:99999"}, "NOMAD_ADDR: must be like"),
        ({"NOMAD_ADDR": "http://[::1"}, "NOMAD_ADDR: must be like"),
        ({"NOMAD_TOKEN": "secret\nsecret"}, "NOMAD_TOKEN"),
        ({"NOMAD_NAMESPACE": "*"}, "one Nomad namespace"),
        ({"NOMAD_CACERT": "/no/such.pem"}, "NOMAD_CACERT: cannot use /no/such.pem: No such file"),
        ({"NOMAD_CACERT": __file__}, "not valid PEM"),
        ({"NOMAD_CLIENT_CERT": "cli.pem"}, "go together"),
    ],
)
def test_a_bad_variable(variables, words):
    with pytest.raises(InvalidInput, match=words) as caught:
        find_endpoint(Options(), variables)
    assert "secret\n" not in str(caught.value) and "secret@" not in str(caught.value)


def test_a_password_is_taken_out_of_the_address():
    endpoint = find_endpoint(Options(), {"NOMAD_ADDR": "https://ann:secret@nomad:4646/"})
    assert (endpoint.address, endpoint.login) == ("https://nomad:4646", ("ann", "secret"))
    assert "secret" not in repr(endpoint)
