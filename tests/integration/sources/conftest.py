import aiohttp.connector
import pytest

from lorakeet_core.config.secrets import read_secret
from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.desired_state import Credentials, SourcePolicy
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_node_agent.adapters.store import Need, RevisionStore
from lorakeet_node_agent.sources import http
from lorakeet_node_agent.sources.access import SourceAccess, SourceLocation


@pytest.fixture(scope="package", autouse=True)
def trusted(authority):
    authority.configure_trust(aiohttp.connector._SSL_CONTEXT_VERIFIED)


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Returns the digest of what a source gives."""
    monkeypatch.setattr(http, "FIRST_PAUSE_SECONDS", 0.001)

    async def fetch(uri, prefixes=None, secret=None, room=2**30, **policy):
        store = RevisionStore(tmp_path / "store", room)
        access = SourceAccess()
        secrets = {"t/s": read_secret({"stringData": secret})} if secret is not None else {}
        access.update(SourcePolicy(**policy), Credentials(secrets))
        try:
            with store.draft(Need.SERVED) as draft:
                async with access.open(
                    SourceLocation(uri, prefixes, "t/a", next(iter(secrets), None))
                ) as s:
                    await s.copy(await s.list_files(), draft)
                assert not list(draft.folder.glob("*.md")), "only what is needed"
                return revision_digest(draft.folder)
        finally:
            assert not list((tmp_path / "store").glob("*/*")), "a draft is left behind"

    return fetch


@pytest.fixture
def refused(fetch):
    """Returns the reason and the message."""

    async def refused(*arguments, **options):
        with pytest.raises(AdapterRefused) as caught:
            await fetch(*arguments, **options)
        assert "hush" not in str(caught.value)
        return f"{caught.value.reason}: {caught.value}"

    return refused


@pytest.fixture
def a(tiny_adapters):
    return tiny_adapters["a"]
