"""The chart's HTTPRoute, behind Traefik."""

import contextlib
import json

import httpx
import pytest
import yaml

from support.cluster import eventually
from support.kube import gateway
from support.kube.release import MODEL, NAME, NAMESPACE, SMALL_POOL, key_of, yaml_blocks
from support.models import random_prompt

HOST = "llm.example.com"
# Traefik's timeouts for a client, 60 s and 180 s by default, are shortened for a reply to outlast.
TIMEOUTS = "--entryPoints.hasty.transport.respondingTimeouts"
SHORT_TIMEOUTS = [f"{TIMEOUTS}.readTimeout=1s", f"{TIMEOUTS}.idleTimeout=1s"]


@pytest.fixture(scope="module")
def release(install, plane):
    gateway.add_kinds(plane)
    (of_manual,) = (block for block in yaml_blocks("guides/install.md") if "httpRoute" in block)
    own = {"httpRoute": {"parentRefs": [{"name": "public"}]}, "pools": {"default": SMALL_POOL}}
    alone = {key: {"replicas": 1} for key in ("agent", "router", "operator")}
    with install(yaml.safe_load(of_manual), own, alone) as release:
        gateway.add_endpoints(release)
        yield release


@pytest.fixture(scope="module")
def urls(release, plane):
    with gateway.traefik(plane, "public", ["web", "hasty"], *SHORT_TIMEOUTS) as urls:
        yield urls


@pytest.fixture(scope="module")
def client(urls):
    headers = {"Host": HOST, "Authorization": f"Bearer {key_of('team-a')}"}
    with httpx.Client(base_url=urls[0], headers=headers, timeout=120, trust_env=False) as client:

        def is_routed():
            body = {"model": MODEL, "prompt": "a", "max_tokens": 1}
            with contextlib.suppress(httpx.TransportError):
                return client.post("/v1/completions", json=body).is_success

        eventually(is_routed)
        yield client


def test_the_gateway_accepts_the_route(client, plane):
    path = f"{gateway.API}/namespaces/{NAMESPACE}/httproutes/{NAME}"
    (parent,) = eventually(lambda: plane.get(path).get("status", {}).get("parents"))
    conditions = {each["type"]: each["status"] for each in parent["conditions"]}
    assert conditions == {"Accepted": "True", "ResolvedRefs": "True"}


def test_a_stream_outlasts_the_gateways_timeouts_and_is_not_buffered(
    client, urls, plane, references
):
    prompt = random_prompt(40)
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 25, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True}
    request = client.build_request("POST", f"{urls[1]}/v1/completions", json=body)

    def begin():
        # On a busy machine, Traefik may not even read the request within its second.
        with contextlib.suppress(httpx.TransportError):
            response = client.send(request, stream=True)
            return response if response.is_success else response.close()

    # Under the brake, the reply takes at least 2.5 s.
    with plane.brake.applied(), contextlib.closing(eventually(begin)) as response:
        chunks = list(response.iter_raw())
    *events, last = b"".join(chunks).decode().removesuffix("\n\n").split("\n\n")
    texts = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
    assert ("".join(texts), last) == (references[None].text(prompt, 25), "data: [DONE]")
    # A buffer would join the events, and never pass one on by itself.
    assert any(chunk.count(b"data: ") == 1 and chunk.endswith(b"\n\n") for chunk in chunks[:-2])


def test_only_the_api_is_published(client, release):
    def is_from_the_gateway(response):
        return (response.status_code, response.text) == (404, "404 page not found\n")

    tokens = client.post("/tokenize", json={"model": MODEL, "prompt": "a b"}).json()["tokens"]
    assert client.post("/detokenize", json={"model": MODEL, "tokens": tokens}).is_success
    assert client.get("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert is_from_the_gateway(client.get("/v1/models", headers={"Host": "other.example.com"}))
    router = f"http://{release.routers()[0].ip}"
    for port, path in [
        (8001, "/admin/state"),
        (8001, "/metrics"),
        (8001, "/ui"),
        (8000, "/healthz"),
    ]:
        assert release.http.get(f"{router}:{port}{path}").status_code != 404
        assert is_from_the_gateway(client.get(path))
