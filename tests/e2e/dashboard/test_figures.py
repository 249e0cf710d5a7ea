"""With two routers, the figures in Chromium and in `lorakeet status` are the usage log's."""

import json
import re
import shutil
import subprocess
import time
from datetime import datetime

import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from support import two_routers
from support.cluster import LORAKEET, Cluster, adapter_yaml, eventually, source
from support.paths import ROOT

PICKY_TEMPLATE = """\
{% for m in messages %}
{% if "secret" in m.content %}{{ raise_exception("no secrets") }}{% endif %}
{{ m.role }}: {{ m.content }}
{% endfor %}"""


def send(cluster, number, model, content="Hello", **headers):
    """Send a chat to each router in turn."""
    url = two_routers.second_url(cluster) if number % 2 else cluster.url
    messages = [{"role": "user", "content": f"{content} {number}"}]
    body = {"model": model, "messages": messages, "max_tokens": 1 + number % 5, "ignore_eos": True}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    cluster.http.post(f"{url}/v1/chat/completions", json=body, headers=headers)


@pytest.fixture(scope="module")
def cluster(browser, tiny_model, tiny_adapters, tmp_path_factory):
    """Its `lines` are those of the usage log, of which the last 8 came after the canary."""
    folder = tmp_path_factory.mktemp("figures")
    picky = shutil.copytree(tiny_adapters["b"], folder / "picky")
    AutoTokenizer.from_pretrained(tiny_model, chat_template=PICKY_TEMPLATE).save_pretrained(picky)
    others = [
        adapter_yaml("busy", tiny_adapters["c"], aliases=["nickname"]),
        adapter_yaml("idle", tiny_adapters["d"], pinned=True, replicas=2),
        adapter_yaml("broken", "/nowhere"),
    ]

    def declare(**spec):
        documents = [
            adapter_yaml("tried", tiny_adapters["a"], tokenizer="adapter", **spec),
            *others,
        ]
        (folder / "new").write_text("---\n".join(documents))
        (folder / "new").rename(folder / "adapters.yaml")

    declare()
    log = folder / "usage.jsonl"
    arguments = [folder / "adapters.yaml", "--model", tiny_model, "--agents=1", "--usage-log", log]
    with Cluster(*arguments, command=two_routers.COMMAND, cwd=ROOT / "tests") as cluster:
        for number, model in enumerate(["busy"] * 41 + ["tried"] * 6 + ["broken"] * 2):
            send(cluster, number, model)
        cluster.canary_declared = time.time()
        declare(canary={"source": source(picky), "percent": 50})
        eventually(lambda: cluster.adapter("tried")["canary"])
        for number, side in enumerate(["stable"] * 4 + ["canary"] * 4):
            send(
                cluster,
                number,
                "tried",
                "secret",
                x_lorakeet_side=side,
                x_request_id=f"job-{number}",
            )
        eventually(lambda: log.read_text().count("\n") == 57)
        cluster.lines = [json.loads(line) for line in log.read_text().splitlines()]
        yield cluster


def visit(page, cluster, address):
    page.goto(f"{cluster.admin_url}/ui#/{address}")


def cell(page, row, title):
    return page.get_by_role("row").filter(has_text=row).locator(f"[data-title='{title}']")


def status(cluster, *arguments):
    command = [LORAKEET, "status", "--admin-port", cluster.admin_port, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def admin(cluster, route):
    return cluster.http.get(f"{cluster.admin_url}/admin/{route}").json()


def lines_of(cluster, name):
    return [line for line in cluster.lines if line["adapter"] == f"default/{name}"]


def total(lines, key):
    return sum(line[key] for line in lines)


def test_the_fleets_figures_stay_once_polls_no_longer_ask_for_their_steps(page, cluster):
    def is_later_poll(response):
        return float(response.url.partition("traffic?since=")[2] or 0) > last

    last = max(datetime.fromisoformat(line["time"]).timestamp() for line in cluster.lines)
    served = sum(line["outcome"] == "ok" for line in cluster.lines)
    figures = page.locator(".figures")
    with page.expect_response(is_later_poll) as poll:
        visit(page, cluster, "")
    assert poll.value.json()["points"] == []
    assert poll.value.json()["total"]["agents"]["default-0"]["requests"] == served
    # The next poll starts only once that one has been drawn.
    page.wait_for_event("response", is_later_poll)
    assert re.match(r"Requests57.* 2 errors · 4 refused", figures.text_content())
    page.get_by_role("link", name="default-0").click()
    expect(figures).to_contain_text(re.compile(rf"Requests{served}\d+ in"))


def test_each_adapters_usage_is_the_logs_and_can_be_sorted(page, cluster):
    visit(page, cluster, "adapters")
    page.get_by_role("button", name="Usage").click()
    for name in ("busy", "tried", "broken", "idle"):
        lines = lines_of(cluster, name)
        failed = sum(line["outcome"] != "ok" for line in lines)
        expect(cell(page, name, "Requests")).to_have_text(str(len(lines)))
        expect(cell(page, name, "Failed")).to_have_text(re.compile(rf"^{failed}( |$)"))
        for title, key in (("Prompt tokens", "promptTokens"), ("Output tokens", "outputTokens")):
            expect(cell(page, name, title)).to_have_text(f"{total(lines, key):,}")
    expect(cell(page, "idle", "Last used")).to_have_text("Not seen")
    expect(page.get_by_text("Routers forget when they restart")).to_be_visible()
    for order, first in (("Most failed", "tried"), ("Busiest", "busy"), ("Longest unused", "idle")):
        page.get_by_role("button", name=order).click()
        expect(page.locator("td.name").first).to_have_text(f"default/{first}")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_status_lists_the_same_usage(cluster):
    shown = status(cluster, "--usage=failed")
    assert re.findall(r"default/(\w+)", shown) == ["tried", "broken", "busy", "idle"]
    lines = lines_of(cluster, "tried")
    tokens = total(lines, "promptTokens") + total(lines, "outputTokens")
    assert re.search(rf"tried +14 +4 +{tokens:,} .* 4 template_refusal", shown)
    assert re.search(r"idle .* not seen", shown) and "Routers forget" in shown
    for row in admin(cluster, "usage")["adapters"]:
        lines = lines_of(cluster, row["name"].partition("/")[2])
        assert row["deviceSeconds"] == pytest.approx(total(lines, "deviceSeconds"), abs=1e-4)
    for line in cluster.lines:
        assert (0 < line["deviceSeconds"] < line["seconds"]) == (line["outcome"] == "ok")


def test_both_sides_count_from_the_canarys_start_and_show_their_refusals(page, cluster):
    visit(page, cluster, "adapters/default/tried")
    sides = page.get_by_role("region", name="Canary against stable")
    expect(sides.locator("[data-title='Requests']")).to_have_text(["4", "4"])
    expect(sides.locator("[data-title='Failed']")).to_have_text(["0%", "100%"])
    causes = sides.locator("[data-title='Causes of failure']")
    expect(causes).to_have_text(["", "4 refused by the template"])
    assert admin(cluster, "adapters/tried")["traffic"]["since"] > cluster.canary_declared
    assert "Failed on the canary side: 4 template_refusal" in status(cluster, "tried")


def test_search_finds_aliases_and_reasons(page, cluster):
    visit(page, cluster, "adapters")
    for word, name in (("nickn", "busy"), ("TooFewAgents", "idle"), ("SourceNotFound", "broken")):
        page.get_by_role("searchbox").fill(word)
        expect(page.locator("td.name a")).to_have_text([f"default/{name}"])


def test_requests_says_that_it_is_cut_and_opens_the_start_of_an_id(page, cluster):
    visit(page, cluster, "requests")
    expect(page.get_by_text("Only the latest 50 are shown.")).to_be_visible()
    page.get_by_role("button", name="Show up to 200").click()
    expect(page.locator(".requests tbody tr")).to_have_count(len(cluster.lines))
    expect(page.get_by_text("are shown.")).to_have_count(0)
    (request_id,) = (
        line["requestId"] for line in cluster.lines if line["clientRequestId"] == "job-1"
    )
    expect(cell(page, request_id, "Request")).to_have_text(f"{request_id}job-1")
    page.get_by_role("searchbox").fill(request_id[:8])
    page.keyboard.press("Enter")
    expect(page.locator(".heading")).to_contain_text(request_id)
    expect(page.locator(".facts")).to_contain_text("job-1")
    assert re.search(rf"{request_id} .* job-1", status(cluster, "--requests=recent"))
    assert "clientRequestId job-1" in status(cluster, "--request", request_id[:8])
