"""The dashboard and `lorakeet status` where API keys are on, for each who may open them."""

import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from support.cluster import LORAKEET, Cluster, adapter_yaml, eventually, failure, key_yaml

TOKENS = {"LORAKEET_ADMIN_TOKEN": "hush-admin", "LORAKEET_READ_TOKEN": "hush-reader"}
KEYS = {"team": "hush-é", "rival": "hush-other"}
# What a page shows when it has met a field that it lacks.
JUNK = r"undefined|null|NaN|\[object"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("declared")


@pytest.fixture(scope="module")
def cluster(browser, folder, tiny_model, tiny_adapters, brake):
    files = tiny_adapters["a"]
    documents = [key_yaml(f"{tenant}/keys", ci=key) for tenant, key in KEYS.items()] + [
        adapter_yaml("rival/chat", files, pinned=True, priority=777),
        adapter_yaml("owner/lent", files, sharedWith=["team"]),
        adapter_yaml("team/old-sql", files, pinned=True),
        adapter_yaml("team/sql", files, aliases=["nick"]),
    ]
    (folder / "all.yaml").write_text("---\n".join(documents))
    flags = ["--model", tiny_model, "--agents=1", "--set=slots=3", "--set=maxPinned=1"]
    with Cluster(folder, *flags, env=TOKENS | brake.env) as cluster:
        eventually(lambda: "lost to rival/chat" in cluster.adapter("team/old-sql")["message"])
        cluster.ids = {
            model: cluster.complete(model, "a", 2, {"Authorization": f"Bearer {key}".encode()}).id
            for model, key in {
                "team/sql": KEYS["team"],
                "owner/lent": KEYS["team"],
                "rival/chat": KEYS["rival"],
            }.items()
        }
        yield cluster


@pytest.fixture
def visit(page, cluster):
    def visit(address, token=None):
        if token:
            page.goto(f"{cluster.admin_url}/ui#token={token}")
            page.get_by_role("button", name="Sign out").wait_for()
        page.goto(f"{cluster.admin_url}/ui#/{address}")

    return visit


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sign_in(page, token):
    page.get_by_label("Token or API key").fill(token)
    press(page, "Continue")


def go(page, address):
    """Open an address as a link would, and wait until its page has been drawn."""
    script = """(address) => new Promise((resolve) => {
        if (location.hash === address) resolve();
        addEventListener("hashchange", resolve, { once: true });
        location.hash = address;
    }).then(() => {})"""
    page.evaluate(script, address)
    expect(page.locator("main .loading")).to_have_count(0)


def tabs(page):
    return page.get_by_role("navigation").get_by_role("link")


def model_box(page):
    return page.get_by_role("combobox", name="Model")


def test_a_tenant_sees_its_own_and_every_link_leads_to_a_page(page, cluster, visit):
    page.expected = ["status of 401", "status of 404"]
    visit("")
    sign_in(page, KEYS["team"])
    expect(page.locator("#viewer")).to_contain_text("Tenant team")
    expect(tabs(page)).to_have_text(["Overview", "Adapters", "Requests", "Playground"])
    expect(page.locator(".figures")).to_contain_text("Adapters ready2 of 2")

    shown = {}
    waiting = {"#/", "#/adapters?sort=requests"}
    while waiting:
        address = waiting.pop()
        go(page, address)
        shown[address] = page.inner_text("body")
        assert not re.search(f"rival|lost to|Not found|Not in this|Offline|{JUNK}", shown[address])
        links = page.locator("a[href^='#/']").evaluate_all("all => all.map((a) => a.hash)")
        waiting |= set(links) - set(shown)
    assert "Not pinned (Outranked)" in shown["#/adapters/team/old-sql"]
    for model in ("team/sql", "owner/lent"):
        assert "The largest part" in shown[f"#/requests/{cluster.ids[model]}"]

    for address, text in {
        "settings": "Not in this view",
        "agents/default-0": "Not in this view",
        "adapters/rival/chat": "There is no adapter",
        f"requests/{cluster.ids['rival/chat']}": "No router remembers",
    }.items():
        visit(address)
        expect(page.get_by_role("main")).to_contain_text(text)


def test_nothing_of_a_tenant_outlasts_its_key(page, folder, visit):
    page.expected = ["status of 401"]
    (folder / "spare.yaml").write_text(key_yaml("team/spare", key="hush-spare"))
    visit("playground", KEYS["team"])
    expect(model_box(page)).to_have_value(re.compile("^team/"))
    expect(page.get_by_label("API key", exact=True)).to_have_count(0)
    press(page, "Sign out")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert "team" not in page.inner_text("body") and not page.evaluate("sessionStorage.length")

    def is_known():
        headers = {"Authorization": "Bearer hush-spare"}
        return page.request.get(page.url.partition("/ui")[0] + "/admin/viewer", headers=headers).ok

    eventually(is_known)
    sign_in(page, "hush-spare")
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Message").fill("A secret")
    press(page, "Send")
    page.get_by_role("link", name="Explain").wait_for()
    (folder / "spare.yaml").unlink()
    expect(page.get_by_text("The router refused that token.")).to_be_visible()
    sign_in(page, KEYS["rival"])
    expect(page.locator("#viewer")).to_contain_text("Tenant rival")
    page.get_by_role("link", name="Playground").click()
    expect(model_box(page)).to_have_value("rival/chat")
    assert not re.search("A secret|team", page.inner_text("body"))


def test_the_read_only_token_shows_the_settings_disabled(page, visit):
    visit("settings", "hush-reader")
    expect(page.locator("#viewer")).to_contain_text("Read-only")
    expect(tabs(page)).to_have_text(["Fleet", "Adapters", "Requests", "Settings"])
    expect(page.locator("[name='kv.ram.size']")).to_be_disabled()
    expect(page.locator("main :is(input, select, button):enabled")).to_have_count(0)
    visit("adapters/team/old-sql")
    expect(page.get_by_role("main")).to_contain_text("lost to rival/chat")
    expect(page.locator("a[href^='#/playground']")).to_have_count(0)


def test_broken_yaml_shows_on_every_page_but_to_no_tenant(page, folder, visit):
    page.expected = ["status of 404"]
    (folder / "broken.yaml").write_text("kind: [")
    visit("", "hush-admin")
    for address in ("", "adapters", "adapters/team/new", "requests", "settings", "playground"):
        go(page, f"#/{address}")
        expect(page.get_by_text("broken.yaml")).to_have_count(1)
    page.goto(f"{page.url.partition('#')[0]}#token={KEYS['team']}")
    expect(page.get_by_role("main")).to_contain_text("Adapters ready")
    assert "broken.yaml" not in page.inner_text("body")
    (folder / "broken.yaml").unlink()


def test_the_playground_lists_the_keys_models_and_keeps_a_refused_message(page, visit):
    page.expected = ["status of 401"]
    visit("playground?model=rival/chat", "hush-admin")
    key = page.get_by_label("API key", exact=True)
    key.fill("wrong")
    expect(page.locator(".controls")).to_contain_text("API key is not known")
    page.get_by_label("Message").fill("A long message")
    press(page, "Send")
    expect(page.locator(".answered")).to_contain_text("API key is not known")
    expect(page.get_by_label("Message")).to_have_value("A long message")

    key.fill(KEYS["team"])
    expect(model_box(page)).to_have_value(re.compile("^team/"))
    model_box(page).click()
    listed = page.get_by_role("listbox").get_by_role("option").all_text_contents()
    assert set(listed[:2]) == {"team/sql", "team/old-sql"}
    assert "owner/lent" in listed and "rival/chat" not in listed


def test_leaving_the_model_box_chooses_what_was_typed(page, visit):
    visit("playground", KEYS["team"])
    for typed, chosen in {
        "len": "owner/lent",
        "sql": "team/sql",
        "nick": "nick",
        "": "nick",
    }.items():
        model_box(page).fill(typed)
        page.keyboard.press("Tab")
        expect(model_box(page)).to_have_value(chosen)
    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Message").fill("Hello")
    press(page, "Send")
    page.get_by_role("link", name="Explain").click()
    expect(page.locator(".facts")).to_contain_text("team/sql")


def test_only_send_sends_a_draft(page, visit, brake):
    visit("playground", KEYS["team"])
    message = page.get_by_label("Message")
    page.get_by_label("Temperature").fill("0")
    message.fill("Tell me about rainbows")
    with brake.applied():
        press(page, "Send")
        expect(page.locator(".answered > p")).not_to_be_empty()
        message.fill("Half a thou")
        press(page, "Stop")
        expect(page.get_by_text("Stopped")).to_be_visible()
    # A click may also come just after the reply's end.
    page.get_by_role("button", name="Stop").click(force=True)
    for box in (page.get_by_label("Max tokens"), model_box(page)):
        box.press("Enter")
    expect(message).to_have_value("Half a thou")
    expect(page.locator(".asked")).to_have_count(1)


def test_status_takes_a_tenants_key_or_the_read_only_token(cluster):
    command = ["status", "--admin-port", cluster.admin_port]
    tenant = {"LORAKEET_API_KEY": KEYS["team"]}

    def status(*arguments, env=tenant):
        return subprocess.check_output(
            [LORAKEET, *command, *arguments], env=os.environ | env, text=True
        )

    for arguments, text in {
        (): "team/old-sql",
        ("old-sql",): "Outranked",
        ("--usage", "requests"): "team/sql",
        ("--request", cluster.ids["owner/lent"]): "Prefill",
    }.items():
        output = status(*arguments)
        assert text in output and not re.search("rival|lost to", output)
    assert "lost to rival/chat" in status(env={"LORAKEET_READ_TOKEN": "hush-reader"})
    assert "LORAKEET_API_KEY" in failure(*command, env={"LORAKEET_API_KEY": "revoked"})
