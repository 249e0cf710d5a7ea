"""Traefik as the cluster's Gateway, on loopback. It reads its routes from the API server."""

import contextlib
import subprocess

from support.kube.release import NAMESPACE
from support.ports import free_port

GROUP = "gateway.networking.k8s.io"
API = f"/apis/{GROUP}/v1"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
# Traefik serves nothing until it can list all of these.
PLURALS = {
    "GatewayClass": "gatewayclasses",
    "Gateway": "gateways",
    "HTTPRoute": "httproutes",
    "GRPCRoute": "grpcroutes",
    "TLSRoute": "tlsroutes",
    "ReferenceGrant": "referencegrants",
    "BackendTLSPolicy": "backendtlspolicies",
}


def _object(**properties):
    fields = {"properties": properties} if properties else {}
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True} | fields


def _references(group, kind):
    defaults = {"group": group, "kind": kind}
    fields = {name: {"type": "string", "default": value} for name, value in defaults.items()}
    return {"type": "array", "items": _object(**fields)}


def add_kinds(plane):
    """Install Gateway API's kinds. They take any content, and default only a route's references."""
    rules = {"type": "array", "items": _object(backendRefs=_references("", "Service"))}
    route = _object(spec=_object(parentRefs=_references(GROUP, "Gateway"), rules=rules))
    for kind, plural in PLURALS.items():
        schema = {"openAPIV3Schema": route if kind == "HTTPRoute" else _object()}
        common = {"served": True, "schema": schema, "subresources": {"status": {}}}
        spec = {
            "group": GROUP,
            "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [common | {"name": v, "storage": v == "v1"} for v in ("v1", "v1beta1")],
        }
        approval = {"api-approved.kubernetes.io": "unapproved, for tests"}
        metadata = {"name": f"{plural}.{GROUP}", "annotations": approval}
        plane.post(CRDS, {"metadata": metadata, "spec": spec})
    names = [f"crd/{plural}.{GROUP}" for plural in PLURALS.values()]
    plane.kubectl("wait", "--for=condition=Established", *names)


def add_endpoints(release):
    """List the pods of every Service, as the controller would if they were not on loopback."""
    plane = release.plane
    for service in plane.get(f"/api/v1/namespaces/{NAMESPACE}/services")["items"]:
        wanted = service["spec"]["selector"].items()
        pods = [pod for pod in release.kubelet.pods() if wanted <= pod.labels.items()]
        (container,) = pods[0].body["spec"]["containers"]
        numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
        name = service["metadata"]["name"]
        owner = {"apiVersion": "v1", "kind": "Service", "name": name}
        body = {
            "metadata": {
                "generateName": f"{name}-",
                "labels": {"kubernetes.io/service-name": name},
                "ownerReferences": [owner | {"uid": service["metadata"]["uid"]}],
            },
            # A slice of the type IPv4 cannot list a loopback address.
            "addressType": "FQDN",
            "endpoints": [{"addresses": [p.ip], "conditions": {"ready": p.ready}} for p in pods],
            "ports": [
                {"name": port["name"], "port": numbers[port["targetPort"]]}
                for port in service["spec"]["ports"]
            ],
        }
        plane.post(f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices", body)


@contextlib.contextmanager
def traefik(plane, name, entry_points, *options):
    """Run a Gateway of this name in the release's namespace, and yield each entry point's URL."""
    ports = {entry: free_port() for entry in entry_points}
    listeners = [{"name": entry, "port": port, "protocol": "HTTP"} for entry, port in ports.items()]
    gateways = f"{API}/namespaces/{NAMESPACE}/gateways"
    for kind, path, spec in [
        (
            "GatewayClass",
            f"{API}/gatewayclasses",
            {"controllerName": "traefik.io/gateway-controller"},
        ),
        ("Gateway", gateways, {"gatewayClassName": name, "listeners": listeners}),
    ]:
        body = {"apiVersion": f"{GROUP}/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        plane.post(path, body)
    command = [
        plane.programs["traefik"],
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
        *(f"--entryPoints.{entry}.address=127.0.0.1:{port}" for entry, port in ports.items()),
        "--providers.kubernetesGateway=true",
        "--providers.providersThrottleDuration=10ms",
        *options,
    ]
    # With nothing else in its environment, it finds no other cluster, proxy or config file.
    environment = {"KUBECONFIG": str(plane.kubeconfig), "HOME": str(plane.folder)}
    with (
        (plane.folder / "traefik.log").open("a") as log,
        subprocess.Popen(command, env=environment, cwd=plane.folder, stdout=log, stderr=log) as run,
    ):
        try:
            yield [f"http://127.0.0.1:{port}" for port in ports.values()]
        finally:
            run.kill()
