"""As much of Kubernetes' API as the operator calls. Filling a real one would take many minutes."""

import asyncio
import itertools
from collections import defaultdict
from typing import Any

import msgspec
from aiohttp import web

Json = dict[str, Any]

GROUP = "lorakeet.dev"
ADAPTERS = f"/apis/{GROUP}/v1alpha1"
TIME = "2026-01-01T00:00:00Z"


class InstantApiServer:
    def __init__(self) -> None:
        self.writes = 0
        self._objects: dict[str, dict[str, msgspec.Raw]] = defaultdict(dict)
        self._events: dict[str, list[bytes]] = defaultdict(list)
        self._versions: dict[str, list[int]] = defaultdict(list)
        self._version = 0
        self._changed = asyncio.Event()

    def routes(self) -> list[web.RouteDef]:
        version = {"groupVersion": f"{GROUP}/v1alpha1", "version": "v1alpha1"}
        group = {"name": GROUP, "versions": [version], "preferredVersion": version}
        leases = "/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        return [
            _constant("/api", {"versions": ["v1"]}),
            _constant("/apis", {"groups": [group]}),
            _constant("/api/v1", _resources("Namespace", "Pod")),
            _constant(ADAPTERS, _resources("Adapter")),
            web.get(ADAPTERS + "/{kind}", self._list),
            web.get("/api/v1/namespaces/{namespace}/{kind}", self._list),
            web.get(ADAPTERS + "/namespaces/{namespace}/adapters/{name}", self._get),
            web.put(ADAPTERS + "/namespaces/{namespace}/adapters/{name}/status", self._put_status),
            web.post("/api/v1/namespaces/{namespace}/events", _echo),
            web.post(leases, _echo),
            web.put(leases + "/{name}", _echo),
            web.get("/{rest:.*}", _not_found),
        ]

    def put(self, kind: str, body: Json) -> None:
        self._version += 1
        metadata = body["metadata"]
        key = f"{metadata['namespace']}/{metadata['name']}"
        metadata |= {"uid": key, "generation": 1, "creationTimestamp": TIME}
        metadata["resourceVersion"] = str(self._version)
        # A real server lists the owner of every field, which about doubles an object's size.
        metadata["managedFields"] = [{"fieldsV1": _fields(body.get(p))} for p in ("spec", "status")]
        text = msgspec.Raw(msgspec.json.encode(body))
        event = {"type": "MODIFIED" if key in self._objects[kind] else "ADDED", "object": text}
        self._objects[kind][key] = text
        self._events[kind].append(msgspec.json.encode(event) + b"\n")
        self._versions[kind].append(self._version)
        self._changed.set()
        self._changed.clear()

    async def _list(self, request: web.Request) -> web.StreamResponse:
        kind = request.match_info["kind"]
        if "watch" in request.query:
            return await self._watch(request, kind)
        objects = self._objects[kind]
        version, start = map(int, request.query.get("continue", f"{self._version} 0").split())
        end = start + int(request.query.get("limit", len(objects)))
        metadata = {"resourceVersion": str(version)}
        if end < len(objects):
            metadata["continue"] = f"{version} {end}"
        items = list(itertools.islice(objects.values(), start, end))
        return web.json_response(body=msgspec.json.encode({"metadata": metadata, "items": items}))

    async def _watch(self, request: web.Request, kind: str) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        since = int(request.query["resourceVersion"])
        sent = sum(version <= since for version in self._versions[kind])
        while True:
            while sent == len(self._events[kind]):
                await self._changed.wait()
            await response.write(self._events[kind][sent])
            sent += 1

    def _adapter(self, request: web.Request) -> Json:
        key = "{namespace}/{name}".format_map(request.match_info)
        return msgspec.json.decode(self._objects["adapters"][key], type=dict)

    async def _get(self, request: web.Request) -> web.Response:
        return web.json_response(self._adapter(request))

    async def _put_status(self, request: web.Request) -> web.Response:
        body = self._adapter(request) | {"status": (await request.json())["status"]}
        self.put("adapters", body)
        self.writes += 1
        return web.json_response(body)


def _fields(value: object) -> Json:
    if isinstance(value, list):
        return {f"k:{index}": _fields(item) for index, item in enumerate(value)}
    return {f"f:{k}": _fields(v) for k, v in value.items()} if isinstance(value, dict) else {}


def _resources(*kinds: str) -> Json:
    common = {"namespaced": True, "singularName": "", "verbs": ["list", "watch", "patch"]}
    return {"resources": [common | {"name": f"{kind.lower()}s", "kind": kind} for kind in kinds]}


def _constant(path: str, body: Json) -> web.RouteDef:
    async def answer(_: web.Request) -> web.Response:
        return web.json_response(body)

    return web.get(path, answer)


async def _echo(request: web.Request) -> web.Response:
    return web.json_response(await request.json())


async def _not_found(_: web.Request) -> web.Response:
    return web.json_response({"message": "not found"}, status=404)
