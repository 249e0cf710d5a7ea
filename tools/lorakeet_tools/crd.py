"""Builds the Adapter CRD from the schemas that the operator reads and writes."""

from lorakeet_core.protocol.adapter import GROUP, VERSION, AdapterSpec
from lorakeet_core.source_uris import SCHEMES
from lorakeet_core.types import Json
from lorakeet_operator.kube.status_schema import StatusFields
from lorakeet_tools.json_schema import plain_schema

_RULES = "x-kubernetes-validations"
_COLUMNS = [
    ("Pool", "string", ".spec.pool", 0),
    ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status', 0),
    ("Pinned", "string", '.status.conditions[?(@.type=="Pinned")].status', 0),
    ("Priority", "integer", ".status.priority", 0),
    ("Replicas", "integer", ".status.replicas", 0),
    ("Revision", "string", ".status.shortRevision", 0),
    ("Reason", "string", '.status.conditions[?(@.type=="Ready")].reason', 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Canary", "integer", ".status.canary.percent", 1),
    ("Device bytes", "integer", ".status.deviceBytes", 1),
    ("Message", "string", '.status.conditions[?(@.type=="Ready")].message', 1),
    ("Pin message", "string", '.status.conditions[?(@.type=="Pinned")].message', 1),
]


def adapter_crd() -> Json:
    schema = {
        "type": "object",
        "description": "A LoRA adapter that Lorakeet serves, as the model NAMESPACE/NAME.",
        "required": ["spec"],
        "properties": {"spec": _spec(), "status": _status()},
    }
    scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, "priority": priority}
            for name, kind, path, priority in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"adapters.{GROUP}",
            # Deleting the CRD would delete every tenant's Adapters.
            "annotations": {
                "helm.sh/resource-policy": "keep",
                "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
            },
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": "Adapter",
                "listKind": "AdapterList",
                "plural": "adapters",
                "singular": "adapter",
            },
            "versions": [version],
        },
    }


def _spec() -> Json:
    def add_range_rule(node: Json) -> Json:
        if "minimum" in node:
            low = node["minimum"]
            high = node["maximum"]
            rule = f"self >= {low} && self <= {high}"
            node[_RULES] = [{"rule": rule, "message": f"must be from {low} to {high}"}]
            node["description"] += f" From {low} to {high}."
        if node.get("default") == "":
            del node["default"]
        return node

    spec = plain_schema(AdapterSpec, add_range_rule)
    fields = spec["properties"]
    # With a default, the API server would add the field to Adapters that were stored without it.
    del fields["suspend"]["default"]
    for source in (fields["source"], fields["canary"]["properties"]["source"]):
        source["properties"]["uri"][_RULES] = [
            {
                "rule": " || ".join(f"self.startsWith('{scheme}')" for scheme in SCHEMES),
                "message": f"must start with one of {', '.join(SCHEMES)}",
            }
        ]
    return spec | {"description": "What to serve, and how much it matters."}


def _status() -> Json:
    status = plain_schema(
        StatusFields, lambda node: {key: node[key] for key in node if key != "default"}
    )
    status["properties"]["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    return status
