"""Calls to agents. Every failure is one of our errors, and every call has a time limit."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from lorakeet_core import wire
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.codec import decode, decode_stream, encode
from lorakeet_core.errors import Failure, ProtocolError, Unavailable, error_from

CONNECT_SECONDS = 5.0


class AgentClient:
    def __init__(self, token: str) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {token}"},
            # No total: a reply may stream for as long as the agent keeps talking.
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=wire.SILENCE_SECONDS),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def put_desired(self, url: str, desired: wire.DesiredState) -> None:
        async with self._call("PUT", url + wire.DESIRED_PATH, data=encode(desired)):
            pass

    async def change_desired(self, url: str, change: wire.DesiredChange) -> None:
        async with self._call("PATCH", url + wire.DESIRED_PATH, data=encode(change)):
            pass

    async def tokenizer(self, url: str, digest: str) -> wire.TokenizerBundle:
        async with self._call("GET", f"{url}{wire.TOKENIZERS_PATH}/{digest}") as response:
            return decode(wire.TokenizerBundle, await response.read())

    async def tokenizer_of(self, url: str, revision: RevisionId) -> str:
        """What a `Holding` would say. The agent gets the revision first, if it has to."""
        async with self._call(
            "POST", url + wire.TOKENIZERS_PATH, data=encode(revision)
        ) as response:
            return decode(str, await response.read())

    async def tokenizer_part(self, url: str, digest: str) -> bytes:
        """An `OwnTokenizer`, or the vocabulary that one names."""
        async with self._call("GET", f"{url}{wire.TOKENIZERS_PATH}/{digest}") as response:
            return await response.read()

    async def revision_files(self, url: str, digest: str) -> dict[str, int]:
        """The size of each file of a revision that the agent has."""
        async with self._call("GET", f"{url}{wire.REVISIONS_PATH}/{digest}") as response:
            return decode(dict[str, int], await response.read())

    async def revision_file(self, url: str, digest: str, name: str) -> AsyncGenerator[bytes, None]:
        async with self._call("GET", f"{url}{wire.REVISIONS_PATH}/{digest}/{name}") as response:
            async for chunk in response.content.iter_any():
                yield chunk

    async def state(self, url: str, *, serving: bool) -> AsyncGenerator[wire.StateUpdate, None]:
        """Without `serving`, updates leave out the blocks, and come only as adapters change."""
        query = {"serving": "true"} if serving else {}
        async with self._call("GET", url + wire.STATE_PATH, params=query) as response:
            async for update in decode_stream(wire.StateUpdate, response.content.iter_any()):
                yield update

    async def generate(
        self, url: str, request: wire.GenerateRequest
    ) -> AsyncGenerator[wire.Output, None]:
        """Outputs up to the one that finishes the reply. Closing this early aborts the work."""
        async with self._call("POST", url + wire.GENERATE_PATH, data=encode(request)) as response:
            async for output in decode_stream(wire.Output, response.content.iter_any()):
                if output.failure:
                    raise error_from(output.failure)
                if output.finish:
                    # Reading to the end lets the connection be used again.
                    await response.content.read()
                    yield output
                    return
                if output.tokens:
                    yield output
        raise Unavailable("the agent ended a reply before its last token")

    @asynccontextmanager
    async def _call(
        self, method: str, url: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method, url, allow_redirects=False, **options
            ) as response:
                if response.status >= 300:
                    raise error_from(decode(Failure, await response.read()))
                yield response
        except TimeoutError:
            raise Unavailable("the agent stopped answering") from None
        except aiohttp.ClientError as error:
            raise Unavailable("the connection to the agent was lost") from error
        except ProtocolError as error:
            raise Unavailable(str(error)) from None
