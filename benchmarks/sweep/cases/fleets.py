"""The admin port and the list of models, with many adapters, keys and tenants.

Each adapter comes with a key, and each ten with a tenant. The history has a request for each.
"""

from functools import cache, partial

from support.cluster import adapter_yaml, eventually
from sweep.case import Case
from sweep.lab import ADAPTERS_OF_A_TENANT

ADAPTERS = 300
_CHAT = {"model": "adapter-0", "messages": [{"role": "user", "content": "Hello."}]}

ROUTES = {
    "models/list": ("/v1/models",),
    "models/one": ("/v1/models/adapter-0",),
    "openapi/document": ("/openapi.json",),
    "chat/among-many": ("/v1/chat/completions", _CHAT),
    "admin/chat": ("/admin/chat", _CHAT),
    "admin/state": ("/admin/state",),
    "admin/fleet": ("/admin/fleet",),
    "admin/adapters": ("/admin/adapters",),
    "admin/adapter": ("/admin/adapters/team-0/adapter-0",),
    "admin/traffic": ("/admin/traffic",),
    "admin/requests": ("/admin/requests?limit=200",),
    "admin/slowest": ("/admin/requests?show=slowest&model=team-0/adapter-0",),
    "admin/settings": ("/admin/settings",),
    "admin/targets": ("/admin/targets",),
    "admin/metrics": ("/metrics",),
    "admin/ui": ("/ui",),
}


@cache
def used_fleet(lab, adapters):
    """Return a fleet in which each tenant has called each of its adapters."""
    site = lab.fleet(adapters)
    lab.script("Yes.")
    for number in range(adapters):
        key = f"hush-{number - number % ADAPTERS_OF_A_TENANT}"
        site.send("/v1/chat/completions", _CHAT | {"model": f"adapter-{number}"}, key=key)
    return site


def _call(request, lab, draw, adapters):
    return used_fleet(lab, adapters).measure(*request)


def _explain(lab, draw, adapters):
    site = used_fleet(lab, adapters)
    request_id = site.send("/v1/chat/completions", _CHAT).headers["x-request-id"]
    return site.measure(f"/admin/requests/{request_id}")


def _change_setting(lab, draw, adapters):
    change = {"kv.ram.minTokens": draw.randrange(256, 4096)}
    return used_fleet(lab, adapters).measure("/admin/settings/default", change, method="PATCH")


def _add_adapter(file, lab, draw, adapters):
    """Add one to a YAML file, and wait until it is served. The polling counts too."""
    site = used_fleet(lab, adapters)
    name = f"new-{draw.randrange(10**9)}"
    url = f"{site.cluster.url}/v1/models/{name}"

    def add():
        with (site.folder / file).open("a") as documents:
            documents.write("---\n" + adapter_yaml(f"team-0/{name}", lab.adapter))
        get = partial(site.cluster.http.get, url, headers={"x-api-key": site.key})
        eventually(lambda: get().is_success, interval=0.25)

    return site.meter.during(add)


CASES = [
    Case("up/start:adapters", ADAPTERS, lambda lab, _, n: lab.fleet(n).start),
    *(Case(f"{name}:adapters", ADAPTERS, partial(_call, each)) for name, each in ROUTES.items()),
    Case("admin/explain:adapters", ADAPTERS, _explain),
    Case("admin/change-setting:adapters", ADAPTERS, _change_setting),
    Case("up/new-file:adapters", ADAPTERS, partial(_add_adapter, "new.yaml"), is_slow=True),
    Case("up/edit-big-file:adapters", ADAPTERS, partial(_add_adapter, "all.yaml"), is_slow=True),
]
