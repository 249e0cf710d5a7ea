// One live setting.

import { h } from "./dom.js";
import { badge, button } from "./parts.js";

const LABELS = {
  enabled: "Enabled",
  size: "Size",
  slots: "Slots",
  minTokens: "Minimum tokens",
  freeFloor: "Free memory floor",
  dailyWriteBudget: "Daily write budget",
  ttl: "TTL",
};
const EXAMPLES = { size: "4Gi", count: "256", duration: "168h" };

/** A setting's value as its input holds it. */
export const asInput = ({ kind, value }) => (kind === "switch" ? value : String(value ?? ""));

function worded(value) {
  if (typeof value !== "boolean") return String(value);
  return value ? "on" : "off";
}

export function settingField(setting, { id, draft, error, edit, reset }) {
  const { key, name, kind, help, unset, configured, override } = setting;
  const value = draft ?? asInput(setting);
  const shared = {
    id,
    name: key,
    "aria-invalid": Boolean(error),
    "aria-describedby": `${id}-error ${id}-help`,
  };
  const input =
    kind === "switch"
      ? h("input", {
          ...shared,
          type: "checkbox",
          role: "switch",
          checked: value,
          onchange: (event) => edit(event.target.checked),
        })
      : h("input", {
          ...shared,
          value,
          placeholder: [EXAMPLES[kind], unset].filter(Boolean).join(", "),
          autocomplete: "off",
          spellcheck: "false",
          oninput: (event) => edit(event.target.value),
        });
  return h(
    "div.setting",
    { key, class: draft !== undefined && "edited" },
    h("label", { for: id }, LABELS[name] ?? name, " ", h("code", key)),
    h("div.row", kind === "switch" && h("span.muted", { "aria-hidden": true }, worded(value)), input),
    h("p.error", { id: `${id}-error` }, error),
    override != null &&
      h(
        "div.row.override",
        badge("info", "Overridden"),
        h("span", "configured: ", h("code", worded(configured))),
        button("Reset", reset, { class: "end", "aria-label": `Reset ${key}` }),
      ),
    h("p.note", { id: `${id}-help` }, help),
  );
}
