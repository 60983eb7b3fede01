"""A client can tell a server that does not answer from one that answers with UNAVAILABLE."""

import pytest

from autoscaler import AutoscalerError
from autoscaler.model.errors import Reason
from autoscaler.rpc.errors import PeerUnreachable
from autoscaler.rpc.server import MAX_OPEN_STREAMS
from tests.rpc.servers import calling


def test_an_absent_server_is_unreachable(kind, tmp_path):
    with calling(kind, f"unix:{tmp_path}/s") as caller, pytest.raises(PeerUnreachable) as caught:
        caller.unary()
    assert caught.value.reason is Reason.UNAVAILABLE


def test_a_server_that_answers_unavailable_is_not_unreachable(kind, tmp_path, processes):
    with kind.serving(tmp_path) as address, calling(kind, address) as caller:
        assert caller.unary()
        with pytest.raises(AutoscalerError) as caught:
            caller.stream(MAX_OPEN_STREAMS + 1)
    assert (type(caught.value), caught.value.reason) == (AutoscalerError, Reason.UNAVAILABLE)
