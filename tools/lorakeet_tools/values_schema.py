"""Builds the schema of the chart's values: the settings, plus the keys that Kubernetes needs."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lorakeet_core.config.settings import (
    AuthSettings,
    PoolSettings,
    RoutingSettings,
    Size,
    SourceSettings,
    TenantSettings,
    VllmSettings,
    quantity_schema,
)
from lorakeet_core.names import LABEL_PATTERN
from lorakeet_core.types import Json
from lorakeet_core.validation import Schema
from lorakeet_tools.json_schema import plain_schema

# The chart passes these on unchanged, and Kubernetes checks them.
Object = dict[str, Any]
Objects = list[Object]
Texts = dict[str, str]
Count = Annotated[int, Field(ge=0)]
GraceSeconds = Annotated[int, quantity_schema("duration", least=10)]


class Image(Schema):
    repository: str
    tag: str
    digest: Annotated[str, Field(pattern="^(sha256:[0-9a-f]{64})?$")]
    pull_policy: Literal["Always", "IfNotPresent", "Never"]


class Workload(Schema):
    resources: Object
    node_selector: Texts
    tolerations: Objects
    affinity: Object
    topology_spread_constraints: Objects
    priority_class_name: str
    pod_annotations: Texts
    pod_labels: Texts
    env: Objects


class Operator(Workload):
    replicas: Count
    resync_seconds: Annotated[int, quantity_schema("duration", least=1)]
    read_secrets: bool


class Service(Schema):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"]
    annotations: Texts


class Router(Workload):
    replicas: Count
    autoscaled: bool
    termination_grace_period_seconds: GraceSeconds
    service: Service


class VllmContainer(Schema):
    image: Image
    resources: Object
    env: Objects


class Agent(Workload):
    image: Image
    kind: Literal["StatefulSet", "DaemonSet"]
    replicas: Count
    autoscaled: bool
    gpus: Count
    runtime_class_name: str
    startup_seconds: Annotated[int, quantity_schema("duration", least=10)]
    termination_grace_period_seconds: GraceSeconds
    max_unavailable: Count
    volumes: dict[str, Object]
    model_size: Size
    vllm: VllmContainer


class PoolVllm(VllmContainer, VllmSettings):
    pass


class Pool(Agent, PoolSettings):
    vllm: PoolVllm


class SecretKey(Schema):
    name: str
    key: str


class Auth(AuthSettings):
    admin_token_secret: SecretKey
    read_token_secret: SecretKey


class Redis(Workload):
    url: Annotated[str, Field(pattern="^(rediss?://([^:@/]*@)?[^@]+)?$")]
    password_secret: SecretKey
    ca_secret: SecretKey
    image: Image


class Tls(Schema):
    enabled: bool
    existing_secret: str
    client_port_secret: str
    admin_port_secret: str


class AdapterVolume(Schema):
    mount_path: Annotated[str, Field(pattern="^(/[-\\w.]+)+$")]
    source: Object


class Crd(Schema):
    install: bool


class NetworkPolicy(Schema):
    enabled: bool
    clients: Objects
    admins: Objects


class Logs(Schema):
    format: Literal["", "json", "text"]
    level: Literal["", "debug", "info", "warning", "error"]


class Tracing(Schema):
    endpoint: Annotated[str, Field(pattern="^(https?://\\S+)?$")]
    sample_ratio: Annotated[float, Field(ge=0, le=1)]


class ServiceMonitor(Schema):
    enabled: bool
    labels: Texts
    interval: str
    installation: Annotated[str, Field(pattern="^[-\\w./]*$")]


class PrometheusRule(Schema):
    enabled: bool
    labels: Texts
    without: list[str]


class GrafanaDashboard(Schema):
    enabled: bool
    labels: Texts
    annotations: Texts


class Ingress(Schema):
    enabled: bool
    class_name: str
    host: str
    tls_secret: str
    annotations: Texts


class HttpRoute(Schema):
    enabled: bool
    parent_refs: Objects
    hostnames: list[str]


class ServiceAccountAnnotations(Schema):
    agent: Texts
    operator: Texts


class Values(Schema):
    pools: dict[str, Pool] = Field(min_length=1)
    sources: SourceSettings
    tenants: dict[str, TenantSettings]
    routing: RoutingSettings
    auth: Auth
    adapter_volume: AdapterVolume
    agent: Agent
    router: Router
    operator: Operator
    redis: Redis
    image: Image
    image_pull_secrets: Objects
    existing_secret: str
    tls: Tls
    service_account_annotations: ServiceAccountAnnotations
    pod_security_context: Object
    crd: Crd
    network_policy: NetworkPolicy
    logs: Logs
    tracing: Tracing
    service_monitor: ServiceMonitor
    prometheus_rule: PrometheusRule
    grafana_dashboard: GrafanaDashboard
    ingress: Ingress
    http_route: HttpRoute
    stream_timeout_seconds: Annotated[int, quantity_schema("duration", least=1, most=99_999)]
    global_values: Object = Field(alias="global")


def values_schema() -> Json:
    def close(node: Json) -> Json:
        """Refuse unknown keys, and leave defaults to values.yaml and the services."""
        node.pop("default", None)
        node.pop("required", None)
        node.pop("quantity", None)
        return node | {"additionalProperties": False} if "properties" in node else node

    schema: Json = plain_schema(Values, close) | {"required": ["pools"]}
    pools = schema["properties"]["pools"]
    tenants = schema["properties"]["tenants"]
    pools["additionalProperties"]["required"] = ["model"]
    pools["propertyNames"] = {"pattern": f"^{LABEL_PATTERN}$", "maxLength": 63}
    tenants["propertyNames"] = {"pattern": f"^(\\*|{LABEL_PATTERN})$", "maxLength": 63}
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | schema
