import { json } from "./api.js";
import { h } from "./dom.js";
import { tierNotices } from "./fleet-notices.js";
import { TIER_NAMES, bytes, plural, sentence, some } from "./format.js";
import { agentLink, badge, button, card, empty, heading, notice, snippet } from "./parts.js";
import { settingField, worded } from "./setting-field.js";
import { SettingsForm } from "./settings-form.js";
import { hasBrokenTier, tierTotal } from "./tier-table.js";

// By pool. What was typed and not applied outlasts a look at another page.
const forms = new Map();

/** `members` are the pool's agents as the fleet lists them, with their tiers. */
function uptake({ agents }, members) {
  const refusals = agents.flatMap(({ name, refusals }) =>
    Object.entries(refusals).map(([key, message]) => ({ name, what: `${key}: ${message}` })),
  );
  const refused = ([what, all]) =>
    notice("bad", `Refused by ${some(all.map(({ name }) => name))}.`, what);
  const broken = new Set(members.filter(hasBrokenTier).map(({ name }) => name));
  const state = ({ name, ready, applied, refusals }) => {
    if (Object.keys(refusals).length) return badge("bad", "Refused");
    if (!ready) return badge("bad", "Not ready");
    if (!applied) return badge("info", "Pending");
    return broken.has(name) ? badge("bad", "A tier has stopped") : badge("good", "Applied");
  };
  const hasApplied = (agent) => agent.applied && !Object.keys(agent.refusals).length;
  const isWell = (agent) => hasApplied(agent) && !broken.has(agent.name);
  const row = (agent) => h("li.row", { key: agent.name }, agentLink(agent.name), state(agent));
  if (!agents.length) return card("Agents", null, empty("No agents", "One that joins gets these."));
  return card(
    "Agents",
    h("span", { role: "status" }, `Applied on ${agents.filter(hasApplied).length} of ${agents.length}`),
    h(
      "div.body.stack",
      [...Map.groupBy(refusals, ({ what }) => what)].map(refused),
      h("ul.uptake.limited", agents.toSorted((a, b) => isWell(a) - isWell(b)).map(row)),
    ),
  );
}

function holds(ready, tier) {
  if (!ready.length) return "No agent is ready";
  const total = tierTotal(ready, tier);
  const each = (amount) => bytes(amount / ready.length);
  return total.size ? `An agent holds ${each(total.bytes)} of ${each(total.size)}` : "Off";
}

function tierCard(form, members, [tier, settings]) {
  const ready = members.filter((agent) => agent.ready);
  const field = (setting) =>
    settingField(setting, {
      id: form.fieldId(setting.key),
      draft: form.drafts[setting.key],
      error: form.errors[setting.key],
      reset: () => form.reset([setting.key]),
      edit: (value) => form.edit(setting.key, value),
    });
  return card(
    TIER_NAMES[tier],
    holds(ready, tier),
    h("div.body.stack", tierNotices(ready, [tier])),
    settings.map(field),
  );
}

function actions(form) {
  const keys = Object.keys(form.drafts);
  if (!keys.length && !form.failure) return null;
  return h(
    "div.actions.row",
    keys.length > 0 && h("span", h("b", `${plural(keys.length, "change")}: `), some(keys)),
    h("span.error", { role: "alert" }, form.failure),
    keys.length > 0 && h("button.primary.end", form.isSaving ? "Applying…" : "Apply"),
    button(keys.length ? "Discard" : "Dismiss", () => form.discard()),
  );
}

function ignoredOverride(form, { key, value, cause }) {
  return notice(
    "warn",
    `${key} is saved as ${worded(value)}, but cannot apply.`,
    sentence(cause),
    button("Reset", () => form.reset([key]), { "aria-label": `Reset ${key}` }),
  );
}

function overrides(form, redraw) {
  const { settings, ignored, values, flags } = form.pool;
  const active = settings.filter((setting) => setting.override != null);
  const keys = [...active, ...ignored].map(({ key }) => key);
  if (!keys.length) {
    form.isAskingToReset = false;
    const more = "After a change, the lines that make it permanent are shown here.";
    return card("Overrides", null, empty("Everything is as configured", more));
  }
  const ask = (isAsking) => () => {
    form.isAskingToReset = isAsking;
    redraw();
    document.getElementById(form.fieldId(isAsking ? "keep" : "reset"))?.focus();
  };
  const outcome = ({ key, written }) =>
    h("li", h("code", key), ` goes from ${worded(written.value)} to ${worded(written.configured)}`);
  const question = [
    h("p", h("b", "Reset them all?"), " A smaller size or a shorter TTL erases cached KV."),
    h("ul", active.map(outcome), ignored.map(({ key }) => h("li", h("code", key), " is forgotten"))),
    h(
      "div.row",
      button(`Reset ${plural(keys.length, "override")}`, () => form.reset(keys), { class: "primary" }),
      button("Cancel", ask(false), { id: form.fieldId("keep") }),
    ),
  ];
  const permanence = [
    h("p.muted", "They last until they are reset.", values && " To make them permanent:"),
    values && [snippet("Helm values, or --config", values), snippet("Flags of lorakeet up", flags)],
  ];
  return card(
    plural(keys.length, "override"),
    !form.isAskingToReset && button("Reset all", ask(true), { id: form.fieldId("reset") }),
    form.isAskingToReset
      ? h("div.body.stack", { key: "question", role: "group", "aria-label": "Reset all?" }, question)
      : h("div.body.stack", permanence),
  );
}

export function settingsPage({ redraw }) {
  let shown, agents;

  function poolForm(form) {
    const { pool } = form;
    const members = agents.filter((agent) => agent.pool === pool.name);
    const tiers = [...Map.groupBy(pool.settings, (setting) => setting.tier)];
    function onsubmit(event) {
      event.preventDefault();
      form.apply();
    }
    return h(
      "form.pool",
      { key: pool.name, "aria-label": `Pool ${pool.name}`, onsubmit },
      h("h2", `Pool ${pool.name}`),
      h(
        "div.stack",
        pool.ignored.map((override) => ignoredOverride(form, override)),
        h("div.tiers", tiers.map((tier) => tierCard(form, members, tier))),
        actions(form),
      ),
      h("div.stack", overrides(form, redraw), uptake(pool, members)),
    );
  }

  return {
    title: "Settings",
    async load() {
      const savesBefore = new Map([...forms].map(([name, form]) => [name, form.saves]));
      const [settings, fleet] = await Promise.all([json("settings"), json("fleet")]);
      shown = settings.pools.map((pool) => {
        const form = forms.get(pool.name) ?? new SettingsForm(redraw);
        forms.set(pool.name, form);
        if (form.saves === (savesBefore.get(pool.name) ?? 0)) form.pool = pool;
        return form;
      });
      agents = fleet.agents;
    },
    view: () => [
      heading("Settings", h("span.muted", "Each is for one agent, and applies without a restart")),
      shown.map(poolForm),
      !shown.length && empty("No pools", "The operator has not published any settings."),
    ],
  };
}
