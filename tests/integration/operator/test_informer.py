"""The operator's view of the cluster, through a proxy that spoils its watches and lists."""

import asyncio
import contextlib
import gc
import json
import socket
import threading

import aiohttp
import kopf
import pytest
from aiohttp import web
from kopf._cogs.aiokits.aiotasks import Scheduler

from lorakeet_core.catalog.redis import RedisAccess
from lorakeet_core.config.settings import Settings
from lorakeet_operator.kube import main
from lorakeet_operator.kube.client import CONFIG_MAPS, SECRETS, Api, load_credentials
from lorakeet_operator.kube.informer import Cache, Informer, Watch, run_informers
from lorakeet_operator.kube.leader import Installation
from support.ports import free_port
from support.waiting import until

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


class Proxy:
    def __init__(self, plane, session):
        self.watches = []
        self.muted = set()
        self.broken_path = None
        self.is_revoked = False
        self._plane = plane
        self._session = session

    async def handle(self, request):
        if self.broken_path and request.path.endswith(self.broken_path):
            return web.json_response({"message": "broken on purpose"}, status=500)
        if self.is_revoked:
            return web.json_response({"message": "Unauthorized"}, status=401)
        url = self._plane.url + request.raw_path
        headers = {"Content-Type": "application/json"}
        data = await request.read()
        async with self._session.request(request.method, url, data=data, headers=headers) as real:
            reply = web.StreamResponse(status=real.status, headers=headers)
            await reply.prepare(request)
            if "watch" in request.query:
                self.watches.append(reply)
            with contextlib.suppress(ConnectionError):
                async for chunk in real.content.iter_any():
                    if id(reply) not in self.muted:
                        await reply.write(chunk)
            return reply


@pytest.fixture
async def proxy(plane, tmp_path, monkeypatch):
    headers = {"Authorization": f"Bearer {plane.token}"}
    connector = aiohttp.TCPConnector(ssl=plane.tls)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        proxy = Proxy(plane, session)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", proxy.handle)
        server = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        plane.write_kubeconfig(
            tmp_path / "config", {}, f"http://127.0.0.1:{server.addresses[0][1]}"
        )
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield proxy
        await server.cleanup()


@contextlib.asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@pytest.mark.parametrize(("fault", "resync_seconds"), [("silent", 2), ("expired", 3600)])
async def test_what_a_watch_misses_is_found(plane, proxy, monkeypatch, fault, resync_seconds):
    monkeypatch.setattr("lorakeet_operator.kube.informer.PAGE_SIZE", 1)
    plane.ensure_namespace(fault)
    path = CONFIG_MAPS.path(fault)

    def create(name):
        plane.post(path, {"metadata": {"name": name, "labels": {"ours": "yes"}}})

    def names():
        return {key.split("/")[1] for key in cache.objects}

    create("stays")
    create("goes")
    cache = Cache(dict, lambda _: None)
    async with contextlib.aclosing(Api(await load_credentials())) as api:
        informer = Informer(api, CONFIG_MAPS, cache, "ours", fault)
        await informer.resync()
        assert names() == {"stays", "goes"}
        first_list = informer.listed_at
        async with running(run_informers([informer], resync_seconds)):
            await until(lambda: proxy.watches and informer.listed_at > first_list)
            # A watch that lags on a slow machine is replaced, so this may not be the first.
            *former, watch = proxy.watches
            proxy.muted.add(id(watch))
            create("comes")
            plane.http.delete(f"{path}/goes")
            if fault == "expired":
                await watch.write(json.dumps(EXPIRED).encode() + b"\n")
            await until(lambda: names() == {"stays", "comes"})
            await until(lambda: len(proxy.watches) > len(former) + 1)
            monkeypatch.setattr(informer, "resync", asyncio.Event().wait)
            create("by-the-new-watch")
            await until(lambda: "by-the-new-watch" in names())


async def test_kinds_that_share_a_watch_each_get_their_own_objects(plane, proxy):
    plane.ensure_namespace("shared")
    informers = [
        Informer(None, kind, Cache(dict, lambda _: None), f"use={kind.plural}", "shared")
        for kind in (CONFIG_MAPS, SECRETS)
    ]
    with contextlib.closing(Watch(informers)):
        await until(lambda: len(proxy.watches) == 2)
        for use in ("configmaps", "secrets"):
            for kind in (CONFIG_MAPS, SECRETS):
                plane.post(kind.path("shared"), {"metadata": {"name": use, "labels": {"use": use}}})
        for kind in (CONFIG_MAPS, SECRETS):
            last = {"name": "last", "labels": {"use": kind.plural}}
            plane.post(kind.path("shared"), {"metadata": last})
        for informer in informers:
            objects = informer.cache.objects
            own = {f"shared/{informer.kind.plural}", "shared/last"}
            await until(lambda objects=objects, own=own: own <= objects.keys())
            assert objects.keys() == own
            assert {f"{body['kind'].lower()}s" for body in objects.values()} == {
                informer.kind.plural
            }


async def test_a_watch_that_is_stopped_amid_an_event_ends_quietly(
    plane, proxy, monkeypatch, caplog
):
    plane.ensure_namespace("amid")
    plane.post(CONFIG_MAPS.path("amid"), {"metadata": {"name": "any"}})
    spawn = Scheduler.spawn
    cancellations = []
    stalled = []

    async def stall(scheduler, coro, *, name):
        await spawn(scheduler, coro, name=name)
        if "configmaps" in name:
            stalled.append(threading.current_thread())
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError as error:
                cancellations.append(error)  # Its traceback keeps kopf's stream open to the end.
                raise

    monkeypatch.setattr(Scheduler, "spawn", stall)
    # The request in which asyncio closes generators is random, and only one order fails.
    informer = Informer(None, CONFIG_MAPS, Cache(dict, lambda _: None), namespace="amid")
    watches = [Watch([informer]) for _ in range(8)]
    await until(lambda: len(set(stalled)) == len(watches))
    for watch in watches:
        watch.close()
    await until(lambda: not any(thread.is_alive() for thread in stalled))
    assert cancellations and "Traceback" not in caplog.text


async def test_a_revoked_account_is_one_warning_and_the_watch_comes_back(plane, proxy, caplog):
    """`helm uninstall` deletes the ServiceAccount while the operator still runs."""
    plane.ensure_namespace("revoked")
    informers = [
        Informer(None, kind, Cache(dict, lambda _: None), namespace="revoked")
        for kind in (CONFIG_MAPS, SECRETS)
    ]
    with contextlib.closing(Watch(informers)):
        await until(lambda: len(proxy.watches) == 2)
        proxy.is_revoked = True
        for watch in proxy.watches:
            await watch.write(json.dumps(EXPIRED).encode() + b"\n")
        await until(lambda: "will be tried again" in caplog.text)
        proxy.is_revoked = False
        plane.post(SECRETS.path("revoked"), {"metadata": {"name": "later"}})
        await until(lambda: "revoked/later" in informers[1].cache.objects)
    assert caplog.text.count("will be tried again") == 1
    assert "Traceback" not in caplog.text


async def test_a_watch_that_fails_as_it_is_stopped_ends_quietly(proxy, monkeypatch, caplog):
    threads = []

    async def watcher(*, resource, **_):
        threads.append(threading.current_thread())
        try:
            await asyncio.Event().wait()
        finally:
            if resource.plural == "secrets":
                raise kopf.LoginError("the account is gone")

    monkeypatch.setattr("kopf._core.reactor.queueing.watcher", watcher)
    with contextlib.closing(Watch([Informer(None, SECRETS, Cache(dict, lambda _: None))])):
        await until(lambda: threads)
    await until(lambda: not threads[0].is_alive())
    gc.collect()
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("broken_path", "complaint"),
    [("/adapters", "stopped listing"), ("/leases/stuck", "cannot reach the API server")],
)
async def test_an_operator_that_cannot_recover_fails_its_liveness_check(
    proxy, monkeypatch, broken_path, complaint
):
    proxy.broken_path = broken_path
    settings = Settings.model_validate({"pools": {"default": {"model": "any"}}})
    installation = Installation("me", "default", "ours", "stuck", None, resync_seconds=0.3)
    redis = RedisAccess(f"redis://127.0.0.1:{free_port()}")
    operator = main.KubeOperator(settings, installation, "token", redis)
    probes = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{probes.getsockname()[1]}/healthz"

    async def probe():
        async with http.get(url) as response:
            return response.status, await response.text()

    async with running(operator.run(probes)), aiohttp.ClientSession() as http, asyncio.timeout(120):
        assert await probe() == (200, "ok")
        monkeypatch.setattr(main, "RESYNC_SECONDS", 0.3)
        monkeypatch.setattr(main, "CUT_OFF_SECONDS", 1 if "leases" in broken_path else 300)
        while (answer := await probe())[0] == 200:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert complaint in answer[1]
