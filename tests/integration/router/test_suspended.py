"""What each caller gets for a suspended adapter."""

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.protocol.adapter import SUSPENDED, AdapterStatus, Condition
from lorakeet_core.protocol.catalog import Access, ApiKey, CanaryEntry, CatalogEntry
from lorakeet_router.api.routes import ROUTES

ENTRY = CatalogEntry(
    "default",
    0,
    0,
    AdapterStatus(*[Condition(False, SUSPENDED)] * 3, revision="sha256:1"),
    canary=CanaryEntry("default", "sha256:2", 100, "base"),
    aliases=("alias",),
    shared_with=("friend",),
)
TENANTS = "owner", "friend", "stranger"
ACCESS = Access(True, {hash_key(tenant.encode()): ApiKey(tenant, "id") for tenant in TENANTS})
CHAT = {"messages": [{"role": "user", "content": "hello"}]}
BODIES = {
    "/v1/chat/completions": CHAT | {"stream": True},
    "/v1/completions": {"prompt": "hello"},
    "/v1/responses": {"input": "hello"},
    "/v1/messages": CHAT | {"max_tokens": 1},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"prompt": "hello"},
    "/detokenize": {"tokens": [1]},
}


async def ask_everywhere(http, tenant, model, side=""):
    headers = {"x-api-key": tenant, "x-lorakeet-side": side}
    posts = [
        await http.post(path, json=BODIES[path] | {"model": model}, headers=headers)
        for path in ROUTES
    ]
    return [*posts, await http.get(f"/v1/models/{model}", headers=headers)]


async def test_those_who_may_call_it_get_a_403_and_others_the_404_of_any_unknown_name(route):
    async with route(adapters={"owner/a": ENTRY}, access=ACCESS) as http:
        for tenant, model, side in [
            ("owner", "a", ""),
            ("owner", "alias", "stable"),
            ("friend", "owner/a", "canary"),
        ]:
            for response in await ask_everywhere(http, tenant, model, side):
                error = response.json()["error"]
                code = error.get("code") or error["details"]["error_code"]
                assert (response.status_code, code) == (403, "model_suspended")
                assert error["message"].startswith("owner/a is suspended")
                assert ("spec.suspend" in error["message"]) == (tenant == "owner")
        hidden, unknown = [await ask_everywhere(http, "stranger", f"owner/{n}") for n in "ab"]
        assert {response.status_code for response in hidden} == {404}
        assert [r.text.replace("owner/a", "owner/b") for r in hidden] == [r.text for r in unknown]
        for tenant in TENANTS:
            listed = (await http.get("/v1/models", headers={"x-api-key": tenant})).json()
            assert [model["id"] for model in listed["data"]] == ["base"]
