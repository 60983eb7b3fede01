import asyncio
import ssl

import pytest
import trustme

from autoscaler.managers.nomad.api import Api, Unreachable
from autoscaler.managers.nomad.endpoint import find_endpoint
from autoscaler.managers.nomad.options import Options


def test_an_untrusted_certificate_names_the_variables_to_set():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)

    async def scenario():
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=context) as server:
            api = Api(find_endpoint(Options(address=f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"), {}))
            try:
                await api.get("nodes")
            finally:
                await api.close()

    with pytest.raises(Unreachable, match=r"certificate verify failed.*see NOMAD_CACERT"):
        asyncio.run(scenario())
