import { describeFailedChange, json } from "./api.js";
import { announce, h } from "./dom.js";
import { TIER_NAMES, bytes, plural, some } from "./format.js";
import { agentLink, badge, button, card, empty, heading, notice, snippet } from "./parts.js";
import { asInput, settingField } from "./setting-field.js";
import { tierTotal } from "./tier-table.js";

// By pool. What was typed and not applied outlasts a look at another page.
const forms = new Map();

function formOf(pool) {
  if (!forms.has(pool)) forms.set(pool, { drafts: {}, errors: {}, failure: null });
  return forms.get(pool);
}

const fieldId = (pool, key) => `${pool}-${key}`;
const overridden = (pool) => pool.settings.filter((setting) => setting.override != null);

function uptake({ agents }) {
  const refusals = agents.flatMap(({ name, refusals }) =>
    Object.entries(refusals).map(([key, message]) => ({ name, what: `${key}: ${message}` })),
  );
  const refused = ([what, all]) =>
    notice("bad", `Refused by ${some(all.map(({ name }) => name))}.`, what);
  const state = ({ ready, applied, refusals }) => {
    if (Object.keys(refusals).length) return badge("bad", "Refused");
    if (!ready) return badge("plain", "Not ready");
    return applied ? badge("good", "Applied") : badge("info", "Pending");
  };
  const hasApplied = (agent) => agent.applied && !Object.keys(agent.refusals).length;
  const row = (agent) => h("li.row", { key: agent.name }, agentLink(agent.name), state(agent));
  return card(
    "Agents",
    h("span", { role: "status" }, `Applied on ${agents.filter(hasApplied).length} of ${agents.length}`),
    h(
      "div.body.stack",
      [...Map.groupBy(refusals, ({ what }) => what)].map(refused),
      h("ul.uptake.limited", agents.toSorted((a, b) => hasApplied(a) - hasApplied(b)).map(row)),
    ),
  );
}

export function settingsPage({ redraw }) {
  let pools, agents;
  let isSaving = false;
  let saves = 0;

  async function save(pool, changes, focusedAfter) {
    if (isSaving || !Object.keys(changes).length) return;
    const form = formOf(pool.name);
    const sent = { ...form.drafts };
    Object.assign(form, { errors: {}, failure: null });
    isSaving = true;
    redraw();
    try {
      const path = `settings/${encodeURIComponent(pool.name)}`;
      ({ pools } = await json(path, { method: "PATCH", body: changes }));
      saves += 1;
      for (const key of Object.keys(changes)) {
        if (form.drafts[key] === sent[key]) delete form.drafts[key];
      }
      announce(`Saved ${Object.keys(changes).join(", ")}.`);
    } catch (failure) {
      form.errors = failure.fields ?? {};
      const refused = pool.settings.find(({ key }) => key in form.errors);
      form.failure = refused ? "Nothing was changed." : describeFailedChange(failure);
      focusedAfter = refused?.key;
    }
    isSaving = false;
    redraw();
    // The button that was pressed is gone, or there is a field to put right.
    document.getElementById(fieldId(pool.name, focusedAfter))?.focus({ preventScroll: !form.failure });
  }

  function reset(pool, settings) {
    return save(pool, Object.fromEntries(settings.map(({ key }) => [key, null])), settings[0].key);
  }

  function field(pool, setting) {
    const { key } = setting;
    const form = formOf(pool.name);
    return settingField(setting, {
      id: fieldId(pool.name, key),
      draft: form.drafts[key],
      error: form.errors[key],
      reset: () => reset(pool, [setting]),
      edit(value) {
        form.drafts[key] = value;
        if (value === asInput(setting)) delete form.drafts[key];
        delete form.errors[key];
        if (!Object.keys(form.errors).length) form.failure = null;
        redraw();
      },
    });
  }

  function tierCard(pool, [tier, settings]) {
    const members = agents.filter((agent) => agent.ready && agent.pool === pool.name);
    const total = tier in TIER_NAMES && members.length > 0 && tierTotal(members, tier);
    const each = (amount) => bytes(amount / members.length);
    return card(
      TIER_NAMES[tier] ?? "All tiers",
      total && (total.size ? `An agent holds ${each(total.bytes)} of ${each(total.size)}` : "Off"),
      settings.map((setting) => field(pool, setting)),
    );
  }

  function actions(pool) {
    const { drafts, failure } = formOf(pool.name);
    const keys = Object.keys(drafts);
    if (!keys.length && !failure) return null;
    const discard = () => {
      forms.delete(pool.name);
      redraw();
      document.getElementById(fieldId(pool.name, keys[0]))?.focus({ preventScroll: true });
    };
    return h(
      "div.actions.row",
      keys.length > 0 && h("span", h("b", `${plural(keys.length, "change")}: `), some(keys)),
      h("span.error", { role: "alert" }, failure),
      keys.length > 0 && h("button.primary.end", isSaving ? "Applying…" : "Apply"),
      button(keys.length ? "Discard" : "Dismiss", discard),
    );
  }

  function permanence(pool) {
    const settings = overridden(pool);
    if (!settings.length) {
      const more = "After a change, the lines that make it permanent are shown here.";
      return card("Overrides", null, empty("Everything is as configured", more));
    }
    return card(
      plural(settings.length, "override"),
      button("Reset all", () => reset(pool, settings)),
      h(
        "div.body.stack",
        h("p.muted", "They last until they are reset. To make them permanent:"),
        snippet("Helm values, or --config", pool.values),
        snippet("Flags of lorakeet up", pool.flags),
      ),
    );
  }

  function poolForm(pool) {
    function onsubmit(event) {
      event.preventDefault();
      const trimmed = ([key, value]) => [key, typeof value === "string" ? value.trim() : value];
      const changes = Object.entries(formOf(pool.name).drafts).map(trimmed);
      save(pool, Object.fromEntries(changes), document.activeElement.name || changes[0]?.[0]);
    }
    const tiers = [...Map.groupBy(pool.settings, (setting) => setting.tier)];
    return h(
      "form.pool",
      { key: pool.name, "aria-label": `Pool ${pool.name}`, onsubmit },
      h("h2", `Pool ${pool.name}`),
      h("div.stack", h("div.tiers", tiers.map((tier) => tierCard(pool, tier))), actions(pool)),
      h("div.stack", permanence(pool), uptake(pool)),
    );
  }

  return {
    title: "Settings",
    async load() {
      const savesBefore = saves;
      const [settings, fleet] = await Promise.all([json("settings"), json("fleet")]);
      // An answer from before a save would undo it on the screen.
      if (saves === savesBefore) pools = settings.pools;
      agents = fleet.agents;
    },
    view: () => [
      heading("Settings", h("span.muted", "Each is for one agent, and applies without a restart")),
      pools.map(poolForm),
      !pools.length && empty("No pools", "The operator has not published any settings."),
    ],
  };
}
