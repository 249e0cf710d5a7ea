"""Calls agents with the cluster's token. Each call has a time limit, and raises RequestError."""

import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from lorakeet_core.client.generate import Receiver
from lorakeet_core.client.link import CONNECT_SECONDS, LOST, SILENT, AgentLink
from lorakeet_core.errors import Failure, ProtocolError, TlsRefused, Unavailable, error_from
from lorakeet_core.protocol.auth import ClusterToken, as_token
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.codec import decode, decode_stream, encode
from lorakeet_core.protocol.common import (
    DESIRED_PATH,
    OVERRIDES_PATH,
    PURGES_PATH,
    REVISIONS_PATH,
    SAMPLING_DEFAULTS_PATH,
    SILENCE_SECONDS,
    STATE_PATH,
    TOKENIZERS_PATH,
)
from lorakeet_core.protocol.desired_state import (
    DesiredChange,
    DesiredState,
    OverrideRequest,
    OverrideResponse,
)
from lorakeet_core.protocol.generate import GenerateRequest
from lorakeet_core.protocol.purges import PurgeReport, PurgeRequest
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_core.protocol.tokenizer import SamplingDefaults, TokenizerBundle
from lorakeet_core.transport.tls import Tls, request_options


class AgentClient:
    def __init__(self, token: ClusterToken | str, tls: Tls | None = None) -> None:
        self.tls = tls
        self._token = as_token(token)
        self._links: dict[str, AgentLink] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            # There is no total limit, since a stream may last for as long as the agent writes.
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        )

    async def aclose(self) -> None:
        for link in list(self._links.values()):
            link.close()
        await self._session.close()

    async def put_desired(self, url: str, desired: DesiredState) -> None:
        async with self._call("PUT", url + DESIRED_PATH, data=encode(desired)):
            pass

    async def change_desired(self, url: str, change: DesiredChange) -> None:
        async with self._call("PATCH", url + DESIRED_PATH, data=encode(change)):
            pass

    async def change_overrides(self, url: str, request: OverrideRequest) -> OverrideResponse:
        """Change live settings. This call and the next go to the operator."""
        async with self._call("POST", url + OVERRIDES_PATH, data=encode(request)) as response:
            return decode(OverrideResponse, await response.read())

    async def purge(self, url: str, request: PurgeRequest) -> PurgeReport:
        async with self._call("POST", url + PURGES_PATH, data=encode(request)) as response:
            return decode(PurgeReport, await response.read())

    async def tokenizer(self, url: str, digest: str) -> TokenizerBundle:
        async with self._call("GET", f"{url}{TOKENIZERS_PATH}/{digest}") as response:
            return decode(TokenizerBundle, await response.read())

    async def tokenizer_of(self, url: str, revision: RevisionId) -> str:
        """Return `RevisionState.tokenizer`. The agent fetches the revision first, if it has to."""
        async with self._call("POST", url + TOKENIZERS_PATH, data=encode(revision)) as response:
            return decode(str, await response.read())

    async def tokenizer_part(self, url: str, digest: str) -> bytes:
        """Return an encoded `AdapterTokenizer`, or the vocabulary that one names."""
        async with self._call("GET", f"{url}{TOKENIZERS_PATH}/{digest}") as response:
            return await response.read()

    async def sampling_defaults(self, url: str, revision: RevisionId) -> SamplingDefaults:
        """Return a revision's defaults. The agent fetches the revision first, if it has to."""
        url += SAMPLING_DEFAULTS_PATH
        async with self._call("POST", url, data=encode(revision)) as response:
            return decode(SamplingDefaults, await response.read())

    async def revision_files(self, url: str, digest: str) -> dict[str, int]:
        """Return the size of each file of a revision that the agent has."""
        async with self._call("GET", f"{url}{REVISIONS_PATH}/{digest}") as response:
            return decode(dict[str, int], await response.read())

    async def revision_file(self, url: str, digest: str, name: str) -> AsyncGenerator[bytes, None]:
        async with self._call("GET", f"{url}{REVISIONS_PATH}/{digest}/{name}") as response:
            async for chunk in response.content.iter_any():
                yield chunk

    async def state(self, url: str, *, serving: bool) -> AsyncGenerator[StateUpdate, None]:
        """Stream an agent's state. Without `serving`, only adapters' changes come, no blocks."""
        query = {"serving": "true"} if serving else {}
        async with self._call("GET", url + STATE_PATH, params=query) as response:
            async for update in decode_stream(StateUpdate, response.content.iter_any()):
                yield update

    async def generate(
        self,
        url: str,
        request: GenerateRequest,
        receive: Receiver,
        accept_seconds: float | None = None,
    ) -> None:
        """Give `receive` an empty output once the agent has accepted the request, then the reply's.

        Cancelling this aborts the request, and so does an error in `receive`.
        """
        if url not in self._links:
            self._links[url] = AgentLink(url, self._token, self.tls, lambda: self._links.pop(url))
        await self._links[url].call(request, receive, accept_seconds)

    @asynccontextmanager
    async def _call(
        self, method: str, url: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        options |= request_options(url, self.tls)
        try:
            async with self._session.request(
                method, headers=self._token.headers, allow_redirects=False, **options
            ) as response:
                if response.status >= 300:
                    raise error_from(decode(Failure, await response.read()))
                yield response
        except TimeoutError:
            raise Unavailable(SILENT) from None
        except aiohttp.ClientError as error:
            if self.tls and isinstance(error.__cause__, ssl.SSLError):
                raise TlsRefused(self.tls.refusal(error.__cause__)) from error
            raise Unavailable(LOST) from error
        except ProtocolError as error:
            raise Unavailable(str(error)) from error
