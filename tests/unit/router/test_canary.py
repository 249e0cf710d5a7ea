"""Which side a request goes to, and the metrics of each."""

from types import SimpleNamespace

from prometheus_client import CollectorRegistry, generate_latest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import CanaryEntry
from lorakeet_router.api.completions.requests import ChatBody
from lorakeet_router.fleet.directory import Target, side_of
from lorakeet_router.inference.request_record import RequestRecord, Usage
from lorakeet_router.telemetry import request_metrics


def on_canary(percent, tenant="t", turns=()):
    def side(number):
        roles = ["system", "user", *turns]
        messages = [{"role": role, "content": f"{role} {number}"} for role in roles]
        messages[0]["content"] = "Be brief."
        return side_of("t/a", tenant, ChatBody(model="a", messages=messages).opening(), percent)

    return {number for number in range(2000) if side(number) == "canary"}


def test_a_conversation_keeps_its_side_as_it_grows_and_as_the_share_does():
    tenth = on_canary(10)
    assert 160 < len(tenth) < 240 and tenth == on_canary(10, turns=("assistant", "user"))
    assert on_canary(0) == set() and tenth < on_canary(11) and len(on_canary(100)) == 2000
    assert len(tenth & on_canary(10, "another")) < 40


def test_routers_of_any_release_agree():
    sides = [side_of("t/a", "t", [("user", str(n))], 50)[0] for n in range(12)]
    assert "".join(sides) == "scscscssssss"


def test_series_are_capped_and_go_with_their_canary(monkeypatch):
    def scrape():
        return generate_latest(registry).decode()

    def try_out(name, digest):
        adapters[name] = SimpleNamespace(canary=CanaryEntry("p", digest, 5, "base"))
        target = Target("p", RevisionId(name, digest), side="canary")
        fields = {"outcome": "ok", "usage": Usage(0, 0, 3), "first_token_seconds": 0.1}
        metrics.observe(RequestRecord("id", target=target, **fields))

    monkeypatch.setattr(request_metrics, "MAX_CANARIES", 2)
    adapters = {}
    registry = CollectorRegistry()
    fleet = SimpleNamespace(catalog=SimpleNamespace(adapters=adapters))
    registry.register(metrics := request_metrics.CanaryMetrics(fleet))
    for name in "aabc":
        try_out(name, "first")
    assert (
        'output_tokens_total{adapter="a",side="canary"} 6.0' in scrape() and '"c"' not in scrape()
    )
    try_out("a", "second")
    assert 'output_tokens_total{adapter="a",side="canary"} 3.0' in scrape()
    adapters.clear()
    assert "adapter=" not in scrape()
