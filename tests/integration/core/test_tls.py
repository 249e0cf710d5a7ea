"""Certificates and tokens between a caller and a port, as they change and when they are bad."""

import asyncio
import contextlib
import socket
import ssl
import subprocess

import aiohttp
import pytest
from aiohttp import web

from lorakeet_cli.services import credentials
from lorakeet_core.catalog.redis import RedisAccess, RedisCatalog
from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import RequestError, SetupError, TlsRefused, Unauthorized
from lorakeet_core.protocol.auth import ClusterToken
from lorakeet_core.protocol.catalog import AgentAddress, Catalog
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.generate import GenerateRequest, SamplingParams
from lorakeet_core.transport import listener
from lorakeet_core.transport.site import require_member, start_site
from lorakeet_core.transport.tls import Tls, _server_context
from lorakeet_operator.kube.catalog_publisher import CatalogPublisher
from lorakeet_operator.local.operator import StateFile
from lorakeet_operator.overrides import SavedOverrides
from lorakeet_operator.reconciler import Reconciler
from lorakeet_router.http.ports import port_tls
from lorakeet_router.http.server import HttpServer
from support.certificates import NAME, foreign, issued, loaded
from support.cluster import eventually
from support.kube.secret_volume import write_secret_folder
from support.ports import free_port, loopback_network
from support.waiting import until

REQUEST = GenerateRequest("id", "r", "model", None, "t", None, [1], SamplingParams(1))


@contextlib.asynccontextmanager
async def port(tls, token=None):
    """Yield the URL of a port that is guarded as an agent's is, and does nothing else."""

    async def answer(request):
        try:
            require_member(request, token or ClusterToken("hush"), tls, "an agent")
        except RequestError as error:
            return web.Response(body=encode(error.failure), status=error.status)
        return web.Response()

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    await runner.setup()
    await start_site(runner, socket.create_server(("127.0.0.1", 0)), tls)
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def serving(files):
    """Return a `Tls` that serves these files unjudged, as one does whose certificate has aged."""
    tls = Tls("anywhere", NAME)
    tls.server = files and _server_context(files["tls.crt"], files["tls.key"])
    return tls


@pytest.mark.parametrize(
    ("tls", "cause"),
    [
        (serving(issued(days_old=91)), "its certificate has expired"),
        (serving(foreign()), "its certificate is foreign"),
        (serving(issued("other.test")), f"its certificate is not for the name {NAME}"),
        (serving(None), "its certificate is missing"),
        (None, "its certificate is missing"),
    ],
    ids=["expired", "foreign", "misnamed", "missing", "off"],
)
async def test_an_agent_with_a_bad_certificate_is_refused_and_named(tls, cause, tmp_path, caplog):
    settings = Settings.model_validate({"pools": {"default": {"model": "any"}}})
    async with (
        port(tls) as url,
        contextlib.aclosing(AgentClient("hush", loaded(issued()))) as client,
    ):
        with pytest.raises(TlsRefused, match=cause):
            await client.put_desired(url, DesiredState())
        with pytest.raises(TlsRefused, match=cause):
            await client.generate(url, REQUEST, print)
        publish = LocalCatalogStore().publish
        reconciler = Reconciler(
            settings, client, 1, publish, StateFile(tmp_path / "overrides", SavedOverrides)
        )
        reconciler.set_agents([AgentAddress("odd", "default", url)])
        reconciler.inputs.has_synced = True
        running = asyncio.create_task(reconciler.run())
        await until(lambda: reconciler.published and reconciler.published.problems)
        running.cancel()
        await asyncio.wait([running])
    (problem,) = reconciler.published.problems
    assert problem.where == "agent odd" and cause in problem.message
    assert caplog.text.count(f"agent odd: {cause}") == 1


async def test_a_redis_with_an_expired_certificate_is_refused_and_named(programs, tmp_path, caplog):
    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", number)) == 0

    write_secret_folder(tmp_path, issued(days_old=91))
    number = free_port()
    options = f"--bind 127.0.0.1 --port 0 --tls-port {number} --tls-auth-clients no"
    options += " --tls-cert-file tls.crt --tls-key-file tls.key"
    command = [programs["redis-server"], *options.split()]
    access = RedisAccess(f"rediss://127.0.0.1:{number}", tls=loaded(issued()))
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:  # noqa: ASYNC220
        try:
            await until(is_up)
            async with contextlib.aclosing(RedisCatalog(access)) as store:
                publisher = CatalogPublisher(store)
                running = asyncio.create_task(publisher.run(Stamp, lambda _: None))
                await publisher.publish(Catalog(Stamp(1, 1)))
                await until(lambda: publisher.is_failing)
                running.cancel()
                await asyncio.wait([running])
        finally:
            server.kill()
    assert publisher.wait_reason.endswith("Redis: its certificate has expired")
    assert "Redis: its certificate has expired" in caplog.text


async def test_plain_http_gets_only_probes_and_metrics(monkeypatch):
    async with (
        port(loaded(issued())) as url,
        contextlib.aclosing(AgentClient("hush")) as client,
        aiohttp.ClientSession(url, raise_for_status=True) as http,
    ):
        for path in ("/healthz", "/readyz", "/metrics"):
            (await http.get(path)).close()
        with pytest.raises(TlsRefused, match="only over TLS"):
            await client.put_desired(url, DesiredState())
        with pytest.raises(TlsRefused, match="only over TLS"):
            await client.generate(url, REQUEST, print)
        monkeypatch.setattr(listener, "OPENING_SECONDS", 0.01)
        for start in (b"", b"\x16"):
            reader, writer = await asyncio.open_connection(*url[7:].split(":"))
            writer.write(start)
            with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
                assert await reader.read() == b"", "a caller that falls silent is cut off"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "tls.crt is missing"),
        (issued() | {"ca.crt": b""}, "ca.crt is missing"),
        (issued() | {"ca.crt": b"junk"}, "ca.crt holds no certificate"),
        (issued() | {"tls.key": issued()["tls.key"]}, "not a certificate and its unencrypted key"),
        (issued(days_old=91), "it has expired"),
        (issued(days_old=-1), "it is not valid yet"),
        (foreign() | {"ca.crt": issued()["ca.crt"]}, "it is foreign"),
        (issued("other.test"), f"it is not for the name {NAME}"),
    ],
)
async def test_a_bad_renewal_is_named_once_and_the_last_certificate_goes_on(files, cause, caplog):
    tls = loaded(issued())
    assert not tls.load(files) and not tls.load(files)
    assert cause in tls.problem and caplog.text.count(cause) == 1
    async with port(tls) as url, contextlib.aclosing(AgentClient("hush", tls)) as client:
        await client.put_desired(url, DesiredState())
    assert tls.load(issued()) and not tls.problem


def token_of(token, previous=""):
    result = ClusterToken()
    assert result.load({"token": token.encode(), "previous-token": previous.encode()})
    return result


async def test_pods_one_edit_of_the_token_apart_accept_each_other_and_no_others_do():
    edits = [token_of("hush-old"), token_of("hush-new\n", "hush-old"), token_of("hush-new")]
    for callee_edits, callee in enumerate(edits):
        for caller_edits, caller in enumerate(edits):
            is_near = abs(callee_edits - caller_edits) <= 1
            async with (
                port(None, callee) as url,
                contextlib.aclosing(AgentClient(caller)) as client,
            ):
                with contextlib.nullcontext() if is_near else pytest.raises(Unauthorized):
                    await client.put_desired(url, DesiredState())


def test_mounted_secrets_are_waited_for_and_followed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(credentials, "POLL_SECONDS", 0.2)
    monkeypatch.setenv("LORAKEET_TLS_NAME", NAME)
    with pytest.raises(SetupError, match="LORAKEET_TLS_DIR is not set"):
        credentials.Mounts().cluster_tls()
    monkeypatch.setenv("LORAKEET_TLS_DIR", str(tmp_path))
    monkeypatch.setenv("LORAKEET_TOKEN_DIR", str(tmp_path))
    with contextlib.closing(credentials.Mounts()) as mounts:
        token = mounts.token()
        tls = mounts.cluster_tls()
        assert tls.problem == "tls.crt is missing" and not token.headers
        write_secret_folder(tmp_path, issued() | {"token": b"hush"})
        mounts.wait()
        first = tls.server
        write_secret_folder(tmp_path, issued() | {"token": b"hush\r\nX-Smuggled: hush"})
        eventually(lambda: tls.server is not first and "should be one line" in caplog.text)
    assert token.headers == {"Authorization": "Bearer hush"} and "hush" not in caplog.text


async def test_a_routers_port_with_its_own_certificate_takes_only_https_from_the_network():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": scope["scheme"].encode()})

    async def get(listening, trusted=None, name=None):
        host, number = listening.getsockname()
        url = f"{'https' if trusted else 'http'}://{host}:{number}"
        context = ssl.create_default_context(cadata=trusted["ca.crt"].decode()) if trusted else True
        async with (
            aiohttp.ClientSession() as http,
            http.get(url, ssl=context, server_hostname=name) as response,
        ):
            return await response.text()

    cluster = foreign()
    public = issued("admin.test")
    own = loaded({key: public[key] for key in ("tls.crt", "tls.key")}, name=None)
    assert not own.load(issued(days_old=91)) and own.problem == "it has expired"
    pod, local = (socket.create_server((a, 0)) for a in (f"{loopback_network()}.3.1", "127.0.0.1"))
    server = HttpServer(app)
    running = asyncio.create_task(server.serve([pod, local], port_tls(own, loaded(cluster))))
    assert await get(pod, public, "admin.test") == await get(pod, cluster, NAME) == "https"
    assert await get(pod) == "this port takes only HTTPS"
    assert await get(local) == "http", "kubectl port-forward comes this way"
    await server.close()
    await running
