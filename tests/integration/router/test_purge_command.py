"""`lorakeet purge` through a real router, whose operator gives scripted reports."""

import asyncio
from dataclasses import replace

import pytest

from lorakeet_cli.purge import run_purge
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import SetupError, Unavailable
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.purges import Confirmation, PurgeReport, Purges
from lorakeet_router.admin.auth import AdminAuth
from support.waiting import until

DONE = PurgeReport("a", "1", 0.0, True, False, 0, (Confirmation("agent", "one", True),), True)
AWAY = replace(DONE, parties=(Confirmation("agent", "one", False, "it is not up"),))


@pytest.fixture
def purge(route, monkeypatch, capsys):
    """Runs the command, and returns its exit status and its output. None is an outage."""
    monkeypatch.setenv("LORAKEET_ADMIN_TOKEN", "hush")

    async def run(*reports, seconds=0, heard="1"):
        namespace = reports[0].namespace
        begins = []

        async def operator(_, url, request):
            begins.append(request.begins)
            if (report := reports[len(begins) - 1]) is None:
                raise Unavailable("another operator is taking over")
            return report

        monkeypatch.setattr(AgentClient, "purge", operator)
        async with route(guard=AdminAuth("hush")) as http:
            fleet = http.seen.router.fleet
            catalog = replace(fleet.catalog, stamp=Stamp(1, 1), purges=Purges({namespace: heard}))
            await fleet._catalogs.publish(catalog)
            await until(lambda: fleet.catalog is catalog)
            arguments = namespace, http.admin.base_url.port, seconds
            status = await asyncio.to_thread(run_purge, *arguments, begins=True, as_json=False)
        assert begins == [True] + [False] * (len(reports) - 1)
        return status, capsys.readouterr().out

    return run


async def test_it_exits_with_3_and_names_who_has_not_confirmed(purge):
    status, output = await purge(AWAY, heard="earlier")
    assert status == 3 and "is purged" not in output
    for text in ("NOT confirmed: it is not up", "NOT confirmed: it has not heard", "a --status"):
        assert text in output


async def test_it_waits_through_a_change_of_leader_and_begins_only_one_purge(purge):
    status, output = await purge(AWAY, None, DONE, seconds=600)
    assert status == 0 and "Namespace a is purged" in output and "NOT" not in output


@pytest.mark.parametrize(("namespace", "warns"), [("a", True), ("default", False)])
async def test_with_keys_off_it_says_that_the_requests_are_defaults(purge, namespace, warns):
    _, output = await purge(replace(DONE, namespace=namespace, requires_keys=False))
    assert ("lorakeet purge default" in output) == warns


def test_it_asks_for_the_only_token_that_would_do(monkeypatch):
    monkeypatch.delenv("LORAKEET_ADMIN_TOKEN", raising=False)
    monkeypatch.setenv("LORAKEET_READ_TOKEN", "hush")
    monkeypatch.setattr("lorakeet_cli.purge.AdminPort", None)
    with pytest.raises(SetupError, match="needs the admin token: set LORAKEET_ADMIN_TOKEN"):
        run_purge("a", 1, 0, begins=True, as_json=False)
