"""What the dashboard says of settings, tiers, slots and suspension, in Chromium."""

import json
import re

import psutil
import pytest
from playwright.sync_api import expect

from support.cluster import Cluster, adapter_yaml, eventually, suspended

NAMES = ["customer-support/refunds-german-v2", "customer-support/refunds-german-v3"]
PAUSED = "team/paused"


@pytest.fixture(scope="module")
def cluster(browser, tiny_model, tiny_adapters, tmp_path_factory):
    folder, state, disk = map(tmp_path_factory.mktemp, ("declared", "state", "kv"))
    documents = [adapter_yaml(name, tiny_adapters["a"], pinned=True) for name in NAMES]
    documents.append(adapter_yaml(PAUSED, tiny_adapters["b"], pinned=True, suspend=True))
    (folder / "adapters.yaml").write_text("---\n".join(documents))
    # The cold disk has no path, so this cannot apply.
    saved = {"version": 1, "state": {"pools": {"default": {"kv.cold.enabled": True}}}}
    (state / "overrides.json").write_text(json.dumps(saved))
    options = ["--agents=1", f"--state-dir={state}", "--set=slots=4", f"--set=kv.fast.path={disk}"]
    with Cluster(folder, "--model", tiny_model, *options) as cluster:
        yield cluster


@pytest.fixture
def settings(page, cluster):
    """The Settings page. What a test overrides is reset after it."""
    page.goto(re.search(r"http\S+/ui#token=.+", cluster.output)[0])
    visit(page, cluster, "settings")
    yield page
    cluster.change_settings(dict.fromkeys(overrides(cluster))).raise_for_status()


def overrides(cluster):
    (pool,) = cluster.http.get(f"{cluster.admin_url}/admin/settings").json()["pools"]
    return {one["key"]: one["override"] for one in pool["settings"] if one["override"] is not None}


def visit(page, cluster, address):
    page.goto(f"{cluster.admin_url}/ui#/{address}")


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def box(page, key):
    return page.locator(f"[name='{key}']")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_usual_spellings_are_read_and_come_back_as_short(settings, cluster):
    expect(box(settings, "kv.fast.ttl")).to_have_value("7d")
    typed = {"kv.fast.ttl": "2 weeks", "kv.fast.dailyWriteBudget": "300GB", "kv.ram.size": "1.1GiB"}
    for key, text in typed.items():
        box(settings, key).fill(text)
    press(settings, "Apply")
    for key, text in zip(typed, ["14d", "300G", "1.1Gi"], strict=True):
        expect(box(settings, key)).to_have_value(text)
        expect(settings.locator("pre").last).to_contain_text(f"{key}={text}")
    assert overrides(cluster)["kv.fast.ttl"] == "336h"


def test_a_bare_number_is_refused_with_units_to_choose_from(settings, cluster):
    box(settings, "kv.fast.ttl").fill("3")
    box(settings, "kv.ram.size").fill(" 8")
    box(settings, "kv.ram.slots").fill("9")
    press(settings, "Apply")
    expect(settings.get_by_text("needs a unit")).to_have_count(2)
    expect(box(settings, "kv.ram.size")).to_be_focused()
    assert overrides(cluster) == {}
    for name in ("8 GiB", "3 d", "Apply"):
        press(settings, name)
    expect(box(settings, "kv.fast.ttl")).to_have_value("3d")
    assert overrides(cluster) == {"kv.ram.size": "8Gi", "kv.ram.slots": 9, "kv.fast.ttl": "72h"}
    # A program may still send one.
    cluster.change_settings({"kv.fast.ttl": 90}).raise_for_status()
    assert overrides(cluster)["kv.fast.ttl"] == "1m30s"


def test_tiers_that_a_floor_has_stopped_say_so(settings, cluster):
    box(settings, "kv.ram.freeFloor").fill("900 TiB")
    press(settings, "Apply")
    for title in ("RAM", "Fast disk"):
        expect(card(settings, title)).to_contain_text(re.compile("has stopped.*freeFloor"))
    expect(card(settings, "Agents").locator(".badge")).to_have_text("A tier has stopped")
    visit(settings, cluster, "")
    expect(settings.get_by_text("RAM and Fast disk have stopped")).to_be_visible()
    expect(card(settings, "KV tiers").get_by_text("Stopped")).to_have_count(2)
    visit(settings, cluster, "settings")
    press(settings, "Reset kv.ram.freeFloor")
    expect(card(settings, "Agents").locator(".badge")).to_have_text("Applied")
    expect(settings.get_by_text("stopped")).to_have_count(0)


def test_edits_made_during_a_save_stay_and_so_does_the_focus(settings, cluster):
    def wait_for_a_save():
        # Playwright calls a route's handler only during another of its calls.
        eventually(lambda: settings.title() and held)

    held = []
    settings.route("**/admin/settings/default", lambda route: held.append(route))
    box(settings, "kv.ram.size").fill("1Gi")
    press(settings, "Apply")
    wait_for_a_save()
    box(settings, "kv.ram.size").fill("4Gi")  # This is the value from before the save.
    box(settings, "kv.ram.slots").fill("1")
    held.pop().continue_()
    expect(card(settings, "RAM")).to_contain_text("Overridden")
    settings.keyboard.type("2")
    expect(box(settings, "kv.ram.slots")).to_have_value("12")
    expect(box(settings, "kv.ram.size")).to_have_value("4Gi")

    settings.keyboard.press("Enter")
    wait_for_a_save()
    box(settings, "kv.ram.slots").fill("13")
    settings.keyboard.press("Enter")
    held.pop().continue_()
    wait_for_a_save()
    held.pop().continue_()
    expect(settings.locator(".actions")).to_have_count(0)
    assert overrides(cluster) == {"kv.ram.slots": 13}


def test_an_override_that_cannot_apply_stays_until_reset_all_is_confirmed(settings, cluster):
    box(settings, "kv.ram.slots").fill("7")
    press(settings, "Apply")
    expect(card(settings, "2 overrides")).to_be_visible()
    notice = settings.locator(".notice")
    expect(notice).to_contain_text(re.compile("kv.cold.enabled is saved as on.*has no folder"))
    press(settings, "Reset all")
    expect(card(settings, "2 overrides")).to_contain_text("kv.ram.slots goes from 7 to 4096")
    press(settings, "Cancel")
    assert overrides(cluster) == {"kv.ram.slots": 7}
    press(settings, "Reset all")
    press(settings, "Reset 2 overrides")
    expect(settings.get_by_text("Everything is as configured")).to_be_visible()
    assert overrides(cluster) == {} and cluster.state()["problems"] == []


def test_a_slot_shows_its_whole_name(page, cluster):
    for address in ("", "agents/default-0"):
        visit(page, cluster, address)
        expect(page.get_by_role("heading", level=1)).to_have_text(address[7:] or "Fleet")
        names = page.locator("a.slot > span")
        expect(names).to_have_text(NAMES)
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert names.evaluate_all("all => all.every((e) => e.scrollWidth <= e.clientWidth)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_suspended_adapter_is_shown_as_such_and_not_as_a_fault(page, cluster):
    visit(page, cluster, "")
    expect(page.locator(".figures")).to_contain_text("2 of 3")
    assert not re.search("not ready|unmet", page.inner_text("main"))
    page.get_by_role("link", name="1 suspended").click()
    expect(page.locator("td.name")).to_have_text([PAUSED])
    expect(page.get_by_role("button", name="Not ready")).to_have_text("Not ready 0")
    page.get_by_role("link", name=PAUSED).click()
    expect(page.locator(".notice")).to_contain_text(re.compile("403.*remove spec.suspend"))
    expect(card(page, "History").locator(".badge")).to_have_text("Current")
    expect(page.get_by_role("link", name="Chat with it")).to_have_count(0)
    visit(page, cluster, f"adapters/{NAMES[0]}")
    expect(card(page, "History").locator(".badge")).to_have_text("Serving")


def test_with_every_agent_down_no_page_says_off_or_serving(page, cluster):
    """This comes last, since it does not wait for the agent to be back."""
    before = set(cluster.children())
    psutil.Process(cluster.agents()["default-0"]["pid"]).kill()

    def replacements():
        # Until a child has started its own program, its parent waits for it.
        started = set(cluster.children()) - before
        return [child for child in started if "lorakeet_node_agent" in child.cmdline()]

    with suspended(eventually(replacements)):
        eventually(lambda: cluster.adapter(NAMES[0])["reason"] == "NoAgents")
        for address, text in {
            "": "No agent is ready to say",
            "agents/default-0": "not known",
            "settings": "No agent is ready",
            f"adapters/{NAMES[0]}": "Current",
        }.items():
            visit(page, cluster, address)
            expect(page.get_by_role("main")).to_contain_text(text)
            assert not re.search(r"\bOff\b|at most 0|Lower its", page.inner_text("main")), address
        expect(card(page, "History").locator(".badge")).to_have_text("Current")
