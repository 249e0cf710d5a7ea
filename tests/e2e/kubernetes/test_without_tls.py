"""The chart with TLS off, as under a mesh. It is the control for test_failures.py's capture."""

from support.kube.capture import IN_THE_CLEAR, overheard, source_prefix
from support.kube.release import SMALL_POOL


def test_a_capture_holds_every_secret(install, tiny_adapters):
    values = {
        "tls": {"enabled": False},
        "pools": {"default": SMALL_POOL},
        "operator": {"replicas": 1},
        "tenants": {"team-c": {"allowedPrefixes": [source_prefix()]}},
    }
    with install(values) as release:
        assert overheard(release, tiny_adapters["c"]) == IN_THE_CLEAR
