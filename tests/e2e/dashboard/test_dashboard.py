"""The dashboard in Chromium, against `lorakeet up`."""

import json
import re
from dataclasses import replace
from urllib.parse import quote

import pytest
import yaml
from playwright.sync_api import expect

from lorakeet_core.config.overrides import LIVE_SETTINGS
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_router.admin.views import describe_agent
from support.cluster import Cluster, adapter_yaml, eventually, source, steady_load
from support.fleets import INFO
from support.models import BLOCK_BYTES, random_prompt
from support.sites import Answer, Site

HOSTILE = "<img src=x onerror=alert(1)><b id=planted>"
TIME = re.compile(r"^\(?[\d.,]+ m?s\)?$")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("declared")


@pytest.fixture(scope="module")
def cluster(browser, folder, tiny_model, tiny_adapters, tmp_path_factory):
    canary = {"source": source(tiny_adapters["b"]), "percent": 10}
    documents = [
        adapter_yaml("a", tiny_adapters["a"], pinned=True, priority=1, replicas=2, canary=canary),
        adapter_yaml("team/c", tiny_adapters["c"], HOSTILE, pinned=True, aliases=[HOSTILE]),
    ]
    (folder / "adapters.yaml").write_text("---\n".join(documents))
    settings = ["slots=3", f"kv.device.size={70 * BLOCK_BYTES}", "kv.restore=always"]
    settings += [f"kv.fast.path={tmp_path_factory.mktemp('kv')}"]
    with Cluster(folder, "--model", tiny_model, *(f"--set={each}" for each in settings)) as cluster:
        cluster.link, cluster.token = re.search(r"(http\S+/ui#token=(.+))", cluster.output).groups()
        yield cluster


@pytest.fixture
def declare(cluster, folder):
    """A function that adds Adapters until the test ends."""

    def declare(*documents):
        (folder / "more.tmp").write_text("---\n".join(documents))
        (folder / "more.tmp").rename(folder / "more.yaml")

    yield declare
    (folder / "more.yaml").unlink()
    eventually(lambda: fleet(cluster)["adapters"]["total"] == 2)


def fleet(cluster):
    return cluster.http.get(f"{cluster.admin_url}/admin/fleet").json()


def ram(cluster, figure):
    return [agent["tiers"]["ram"][figure] for agent in cluster.agents().values()]


def visit(page, cluster, address):
    page.goto(f"{cluster.admin_url}/ui#/{address}")


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def row(within, text):
    return within.get_by_role("row").filter(has_text=text)


def cell(row, title):
    return row.locator(f"[data-title='{title}']")


def setting(page, key):
    return page.locator(".setting").filter(has=page.locator(f"[name='{key}']"))


def enter(page, key, value):
    setting(page, key).get_by_role("textbox").fill(value)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def chat(page, message):
    page.get_by_label("Max tokens").fill("8")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Message").fill(message)
    press(page, "Send")


def tab_to(page, target):
    target.wait_for()
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            expect(target).to_have_css("outline-style", "solid")
            return
    pytest.fail(f"Tab does not reach {target}")


def test_a_chat_leads_to_its_explanation(page, cluster):
    visit(page, cluster, "playground?model=team/c")
    chat(page, "Tell me about rainbows")
    page.get_by_role("link", name="Explain").wait_for()
    messages = [{"role": "user", "content": "Tell me about rainbows"}]
    same = cluster.client.chat.completions.create(
        model="team/c", messages=messages, max_tokens=8, temperature=0
    )
    assert page.locator(".answered > p").text_content() == same.choices[0].message.content

    page.get_by_role("link", name="Explain").click()
    expect(card(page, "Verdict")).to_contain_text("The largest part")
    request_id = page.url.rpartition("/")[2]
    explanation = cluster.http.get(f"{cluster.admin_url}/admin/requests/{request_id}").json()
    expect(card(page, "Verdict")).to_contain_text(explanation["choice"])
    candidates = card(page, "Candidates")
    expect(row(candidates, "Chosen").get_by_role("link")).to_have_text(explanation["agent"])
    for agent in cluster.agents():
        for term in ("Queue", "Slot wait", "Adapter load", "Restore", "Prefill", "Cost"):
            expect(cell(row(candidates, agent), term)).to_have_text(TIME)
    for title, term in (("Prefill", "prefill"), ("First token", "firstToken")):
        for side in ("Predicted", "Actual"):
            shown = cell(row(card(page, "Predicted against actual"), title), side).text_content()
            amount, unit = shown.split()
            seconds = float(amount) / (1000 if unit == "ms" else 1)
            assert seconds == pytest.approx(explanation[side.lower()][term], rel=0.06, abs=1e-4)


def test_agents_keep_a_smaller_ram_size_until_it_is_reset(page, cluster, references):
    prompts = [random_prompt(1028, seed) for seed in range(4)]
    size = 10 * BLOCK_BYTES
    for prompt in prompts:
        cluster.complete("base:default", prompt)
    eventually(lambda: max(ram(cluster, "bytes")) > size)
    page.goto(cluster.link)
    page.get_by_role("link", name="Settings").click()
    assert cluster.token not in page.url
    expect(page.locator(".setting")).to_have_count(len(LIVE_SETTINGS))
    field = setting(page, "kv.ram.size")
    expect(field).to_contain_text(LIVE_SETTINGS["kv.ram.size"].help)

    enter(page, "kv.ram.size", "80Ki")
    with steady_load(lambda: cluster.complete("base:default", [1], 16).text, clients=1) as replies:
        press(page, "Apply")
        expect(field).to_contain_text(re.compile("Overridden.*configured: 4Gi"))
        eventually(lambda: max(ram(cluster, "bytes") + ram(cluster, "size")) == size)
    assert set(replies) == {references[None].text([1], 16)}
    expect(card(page, "RAM")).to_contain_text("of 80 KiB")
    expect(card(page, "Agents")).to_contain_text("Applied on 2 of 2")
    values, flags = card(page, "1 override").locator("pre").all_text_contents()
    assert yaml.safe_load(values) == {"pools": {"default": {"kv": {"ram": {"size": "80Ki"}}}}}
    assert flags == "--set pools.default.kv.ram.size=80Ki"

    page.get_by_role("link", name="Fleet").click()
    expect(page.get_by_text("1 setting overridden")).to_be_visible()
    disk = row(card(page, "KV tiers"), "Fast disk")
    expect(cell(disk, "Worth it?")).to_have_text("No hits yet")
    assert cluster.complete("base:default", prompts[0]).text == references[None].text(prompts[0], 8)

    page.get_by_role("link", name="Review").click()
    press(page, "Reset kv.ram.size")
    expect(field.get_by_role("textbox")).to_have_value("4Gi")
    expect(field).not_to_contain_text("Overridden")
    eventually(lambda: ram(cluster, "size") == [4 * 1024**3] * 2)


def test_a_bad_setting_is_refused_beside_its_field_and_changes_nothing(page, cluster):
    page.expected = ["status of 400", "ERR_TIMED_OUT"]
    page.goto(cluster.link)
    visit(page, cluster, "settings")
    enter(page, "kv.ram.size", "1Gi")
    page.route("**/admin/settings/default", lambda route: route.abort("timedout"), times=1)
    press(page, "Apply")
    expect(page.get_by_text("the change may or may not be saved")).to_be_visible()
    enter(page, "kv.ram.slots", "many")
    press(page, "Apply")
    refused = setting(page, "kv.ram.slots")
    expect(refused.locator(".error")).to_contain_text("'many' is not a whole number")
    expect(refused.get_by_role("textbox")).to_be_focused()
    expect(page.locator("[aria-invalid=true]")).to_have_count(1)
    expect(page.get_by_text("Nothing was changed.")).to_be_visible()
    assert fleet(cluster)["overrides"] == 0
    press(page, "Discard")
    expect(setting(page, "kv.ram.size").get_by_role("textbox")).to_have_value("4Gi")


def test_a_change_asks_for_the_token_until_it_is_right(page, cluster):
    page.expected = ["status of 401"]
    visit(page, cluster, "settings")
    enter(page, "kv.ram.slots", "7")
    press(page, "Apply")
    page.get_by_label("Token or API key").fill("wrong")
    press(page, "Continue")
    expect(page.get_by_text("The router refused that token.")).to_be_visible()
    assert fleet(cluster)["overrides"] == 0
    page.get_by_label("Token or API key").fill(cluster.token)
    press(page, "Continue")
    expect(setting(page, "kv.ram.slots")).to_contain_text("Overridden")
    press(page, "Reset all")
    press(page, "Reset 1 override")
    expect(page.get_by_text("Everything is as configured")).to_be_visible()


def test_another_site_changes_nothing_even_with_the_token(tab, cluster):
    tab.goto(cluster.link)
    attempts = """async ([url, token]) => {
        const body = JSON.stringify({"kv.ram.slots": 7});
        const headers = {"content-type": "application/json", authorization: `Bearer ${token}`};
        const tries = [{method: "PATCH", headers}, {method: "POST", mode: "no-cors"}];
        const ends = await Promise.allSettled(tries.map((how) => fetch(url, {body, ...how})));
        return ends.map((end) => end.value?.type ?? "blocked");
    }"""
    with Site() as site:
        framing = f"<iframe src='{cluster.link}'></iframe>".encode()
        site.files["/"] = Answer(body=framing, headers={"Content-Type": "text/html"})
        with tab.expect_console_message(lambda said: "frame-ancestors" in said.text):
            tab.goto(f"{site.url}/")
        url = f"{cluster.admin_url}/admin/settings/default"
        assert tab.evaluate(attempts, [url, cluster.token]) == ["blocked", "opaque"]
    assert fleet(cluster)["overrides"] == 0


def test_names_messages_and_replies_stay_text(page, cluster, declare):
    def assert_is_text(where):
        expect(page.locator(where).filter(has_text=HOSTILE).first).to_be_visible()
        assert page.locator("#planted, main img").count() == 0

    page.expected = ["status of 404"]
    declare(adapter_yaml("lost", f"/{HOSTILE}"), adapter_yaml(HOSTILE, "/nowhere"))
    cluster.wait_refused("lost", HOSTILE)
    unknown = cluster.http.post(
        f"{cluster.url}/v1/completions", json={"model": HOSTILE, "prompt": "a"}
    )
    for address, where in {
        "": ".notice",
        "adapters": "td",
        "adapters/default/lost": ".notice",
        "adapters/team/c": ".facts",
        f"adapters/{quote(HOSTILE)}": "h1",
        f"requests/{unknown.headers['x-request-id']}": ".verdict",
    }.items():
        visit(page, cluster, address)
        assert_is_text(where)

    # Only an agent on vLLM can lack its lower tiers, so the router's answer is replaced.
    shown = fleet(cluster)
    shown["agents"][0]["noTiersBecause"] = HOSTILE
    page.route("**/admin/fleet", lambda route: route.fulfill(json=shown))
    visit(page, cluster, f"agents/{shown['agents'][0]['name']}")
    assert_is_text(".notice:has-text('No KV tiers')")

    # The tiny model cannot be made to say the markup, so its reply is replaced.
    chunk = {"choices": [{"delta": {"content": HOSTILE}, "finish_reason": "stop"}]}
    page.route("**/admin/chat", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    visit(page, cluster, "playground")
    chat(page, HOSTILE)
    assert_is_text(".asked")
    assert_is_text(".answered")


def test_the_keyboard_alone_finds_why_a_pin_is_unmet_and_chats(page, cluster):
    keys = page.keyboard
    visit(page, cluster, "")
    expect(page.get_by_text("1 pin unmet")).to_be_visible()
    keys.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    keys.type("team")
    tab_to(page, page.get_by_role("link", name="team/c"))
    keys.press("Enter")
    expect(page.locator(".notice")).to_contain_text(re.compile(r"Not pinned \(Outranked\).*Raise"))
    tab_to(page, page.get_by_role("link", name="Chat with it"))
    keys.press("Enter")
    tab_to(page, page.get_by_role("combobox", name="Model"))
    keys.type("default/a\n")
    tab_to(page, page.get_by_label("Max tokens"))
    keys.type("4")
    tab_to(page, page.get_by_label("Message"))
    keys.type("Hello\n")
    page.get_by_role("link", name="Explain").wait_for()
    keys.press("Shift+Tab")
    keys.press("Enter")
    expect(page.locator(".facts")).to_contain_text("default/a")


def test_every_page_loads_and_fits_a_phone(page, cluster):
    body = {"model": "a", "prompt": "a", "max_tokens": 1}
    reply = cluster.http.post(f"{cluster.url}/v1/completions", json=body)
    page.set_viewport_size({"width": 360, "height": 740})
    for address, text in {
        "": "Fast disk",
        "agents/default-0": "of which pins may take",
        "adapters": "team/c",
        "adapters/default/a": "Canary against stable",
        "requests": reply.headers["x-request-id"],
        f"requests/{reply.headers['x-request-id']}": "Predicted against actual",
        "settings": "Daily write budget",
        "playground": "Chat with a model",
        "nowhere": "no page at this address",
    }.items():
        visit(page, cluster, address)
        expect(page.get_by_role("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
        assert not re.search(r"undefined|NaN|\[object", page.inner_text("main")), address


def test_the_theme_follows_the_system_until_one_is_chosen(page, cluster):
    def is_dark():
        colours = "body => ['backgroundColor', 'color'].map((name) => getComputedStyle(body)[name])"
        behind, text = (
            sum(map(int, re.findall(r"\d+", colour)))
            for colour in page.locator("body").evaluate(colours)
        )
        assert abs(behind - text) > 500
        return behind < text

    visit(page, cluster, "")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_label("Theme").select_option("Light")
    page.reload()
    assert not is_dark()


def test_2000_adapters_are_searched_and_drawn_a_page_at_a_time(page, cluster, declare):
    # Their pool does not exist, so that no agent has to read them.
    declare(*(adapter_yaml(f"many/n{n}", "/nowhere", pool="absent") for n in range(2000)))
    visit(page, cluster, "adapters")
    names = page.locator("td.name")
    expect(page.get_by_text("1–50 of 2,002")).to_be_visible()  # noqa: RUF001
    expect(names).to_have_count(50)
    press(page, "Next")
    expect(names.first).to_have_text("many/n50")
    page.get_by_role("searchbox").press_sequentially("MANY/n199")
    found = ["many/n199", *(f"many/n199{n}" for n in range(10))]
    expect(names).to_have_text(found)
    page.reload()
    expect(names).to_have_text(found)


def test_hundreds_of_adapters_on_an_agent_are_summed_up_by_size(page, cluster):
    # The cluster has fixed slots, so the router's answer is that for a made-up agent.
    room = Footprint(2**30, 2**30, 2**30, 4096)
    state = AgentState(replace(INFO, slots=room.slots, adapter_room=room, pin_room=room))
    for number in range(500):
        key = RevisionId(f"many/n{number}", "digest")
        size = Footprint.of_adapter(2**20 if number else 2**23)
        invocation = () if number else (1,)
        state.holdings[key] = RevisionState(
            key, "slot", number < 10, footprint=size, invocation=invocation
        )
        state.resident.add(key)
    agents = [describe_agent(AgentAddress("full", "default"), state)]
    shown = fleet(cluster) | {"agents": agents}
    page.route("**/admin/fleet", lambda route: route.fulfill(json=shown))
    visit(page, cluster, "")
    expect(card(page, "Agents")).to_contain_text(
        re.compile("10 pinned, 17 MiB.*490 idle, 490 MiB.*517 MiB free")
    )
    chips = page.locator(".slot")
    expect(chips).to_have_count(0)
    page.get_by_role("link", name="full", exact=True).click()
    expect(chips).to_have_count(48)
    expect(chips.first).to_have_text("many/n0pinned · 8 MiB · activated")
    press(page, "Show all 500")
    expect(chips).to_have_count(500)


def test_a_locked_router_asks_for_its_token_and_a_lost_one_is_marked(page, tiny_model, tmp_path):
    page.expected = ["status of 401", "net::ERR_"]
    env = {"LORAKEET_ADMIN_TOKEN": "a+b/c="}
    with Cluster(tmp_path, "--model", tiny_model, "--agents=1", env=env) as locked:
        visit(page, locked, "adapters")
        press(page, "Cancel")
        press(page, "Enter the token")
        page.get_by_label("Token or API key").fill("a+b/c=")
        page.keyboard.press("Enter")
        expect(page.get_by_text("No adapters yet")).to_be_visible()
        page.reload()
        expect(page.get_by_text("No adapters yet")).to_be_visible()
    expect(page.locator("#outage")).to_contain_text(re.compile("did not answer.*as of"))
    expect(page.get_by_text("No adapters yet")).to_be_visible()
