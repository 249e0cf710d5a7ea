"""Which of the chart's containers get which credentials."""

import json

import pytest
import yaml

from support.cluster import eventually
from support.kube.release import CHART

OWN = {"existingSecret": "own", "clientPortSecret": "public", "adminPortSecret": "admins"}


@pytest.fixture
def render(plane):
    def render(values):
        arguments = ["lorakeet", CHART, "--namespace=dry-run", "--values=-"]
        text = plane.run("helm", "template", *arguments, text=json.dumps(values))
        plane.ensure_namespace("dry-run")
        plane.apply(text, "--dry-run=server", "--server-side", "--force-conflicts")
        return list(filter(None, yaml.safe_load_all(text)))

    return render


def secrets_of(objects):
    """Return the Secrets that each main container and sidecar mounts, as `name` or `name/key`."""
    found = {}
    for pod in (o["spec"]["template"]["spec"] for o in objects if "template" in o.get("spec", {})):
        sources = {volume["name"]: volume.get("secret") for volume in pod["volumes"]}
        sidecars = [each for each in pod.get("initContainers", []) if "restartPolicy" in each]
        for container in pod["containers"] + sidecars:
            mounted = (sources.get(mount["name"]) for mount in container.get("volumeMounts", []))
            found[container["name"]] = {
                "/".join(filter(None, (source["secretName"], item.get("key"))))
                for source in filter(None, mounted)
                for item in source.get("items", [{}])
            }
    return found


def test_no_pod_has_the_cas_key_and_vllm_has_no_credential(render):
    objects = render({"pools": {"default": {"engine": "vllm"}}})
    both = {"lorakeet-tls", "lorakeet-generated/token", "lorakeet-generated/previous-token"}
    wanted = {"router": both, "agent": both, "redis": {"lorakeet-tls"}}
    assert secrets_of(objects) == wanted | {"operator": set(), "vllm": set()}


def test_the_users_certificates_take_the_place_of_the_operators(render):
    objects = render({"tls": OWN})
    assert [o["metadata"]["name"] for o in objects if o["kind"] == "Secret"] == [
        "lorakeet-generated"
    ]
    mounted = secrets_of(objects)
    assert all("own" in secrets for secrets in mounted.values())
    assert {"public", "admins"} < mounted["router"]
    assert json.dumps(objects).count('"port": "http", "scheme": "HTTPS"') == 3


@pytest.mark.parametrize("tls", [None, {"enabled": None}])
def test_a_null_in_the_values_does_not_turn_tls_off(render, tls):
    assert render({"tls": tls}) == render({})


def test_an_admin_certificate_needs_tls_between_routers(plane):
    values = "--set=tls.enabled=false,tls.adminPortSecret=admins"
    assert "needs tls.enabled" in plane.run("helm", "template", CHART, values, fails=True)


def test_tls_is_not_changed_while_that_would_lose_revisions(plane):
    def upgrade(*values, **options):
        arguments = ["guarded", CHART, "--install", "-n", "guarded", "--dry-run=server"]
        return plane.run(
            "helm", "upgrade", *arguments, "--set=crd.install=false", *values, **options
        )

    names = {"name": "lorakeet", "instance": "guarded", "component": "agent"}
    labels = {f"app.kubernetes.io/{key}": value for key, value in names.items()}
    # This is an agent of the last release. The gate keeps it off every node.
    spec = {"containers": [{"name": "agent", "image": "old"}], "schedulingGates": [{"name": "no"}]}
    spec["volumes"] = [{"name": "store", "emptyDir": {}}]
    plane.post("/api/v1/namespaces", {"metadata": {"name": "guarded"}})
    eventually(lambda: plane.get("/api/v1/namespaces/guarded/serviceaccounts/default"))
    pods = "/api/v1/namespaces/guarded/pods"
    plane.post(pods, {"metadata": {"name": "old-0", "labels": labels}, "spec": spec})
    try:
        refusal = upgrade(fails=True)
        assert "old-0 could not hand over" in refusal and "tls.enabled=false" in refusal
        upgrade("--set=tls.enabled=false")
        upgrade("--set=sources.archiveUri=s3://bucket/archive")
    finally:
        plane.http.delete(f"{pods}/old-0")
    upgrade()
