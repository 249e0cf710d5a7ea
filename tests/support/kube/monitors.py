"""Stands in for prometheus-operator: its kinds, and ServiceMonitors as Prometheus's jobs."""

import re

from support.kube.release import NAMESPACE

GROUP = "monitoring.coreos.com"


def add_kinds(plane):
    """Install prometheus-operator's CRDs, with schemas that take any content."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]}
        name = f"{names['plural']}.{GROUP}"
        plane.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            {"metadata": {"name": name}, "spec": spec},
        )
        plane.kubectl("wait", "--for=condition=Established", f"crd/{name}")


def installed(release, plural):
    return release.plane.get(f"/apis/{GROUP}/v1/namespaces/{NAMESPACE}/{plural}")["items"]


def scrape_configs(release):
    """Return the Prometheus jobs that the release's ServiceMonitors stand for."""
    return [
        _job(release, monitor, endpoint)
        for monitor in installed(release, "servicemonitors")
        for endpoint in monitor["spec"]["endpoints"]
    ]


def _job(release, monitor, endpoint):
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    services = release.plane.get(f"/api/v1/namespaces/{NAMESPACE}/services")["items"]
    job = {
        "job_name": monitor["metadata"]["name"],
        "metrics_path": endpoint["path"],
        "scrape_interval": endpoint["interval"],
        "relabel_configs": [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
            for rule in endpoint["relabelings"]
        ],
        "static_configs": [
            target
            for service in services
            if wanted <= service["metadata"]["labels"].items()
            for target in _targets(release, service, endpoint["port"])
        ],
    }
    if secret := endpoint.get("authorization", {}).get("credentials"):
        job["authorization"] = {"credentials": release.secret(**secret)}
    if tls := endpoint.get("tlsConfig"):
        (ca := release.folder / "scrape-ca.crt").write_text(release.secret(**tls["ca"]["secret"]))
        job["scheme"] = endpoint["scheme"]
        job["tls_config"] = {"ca_file": str(ca), "server_name": tls["serverName"]}
    return job


def _targets(release, service, port_name):
    (port,) = (port for port in service["spec"]["ports"] if port["name"] == port_name)
    for pod in release.kubelet.pods():
        if service["spec"]["selector"].items() <= pod.labels.items():
            (container,) = pod.body["spec"]["containers"]
            numbers = {each["name"]: each["containerPort"] for each in container["ports"]}
            labels = {"namespace": NAMESPACE, "pod": pod.name, "container": container["name"]}
            labels |= {"service": service["metadata"]["name"], "endpoint": port_name}
            yield {"targets": [f"{pod.ip}:{numbers[port['targetPort']]}"], "labels": labels}
