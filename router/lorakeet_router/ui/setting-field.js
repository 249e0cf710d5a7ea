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
const EXAMPLES = { size: "4GiB", count: "256", duration: "7d" };
const UNITS = { size: ["MiB", "GiB", "TiB"], duration: ["min", "h", "d"] };

/** A setting's value as its input holds it. */
export const asInput = ({ kind, written: { value } }) => (kind === "switch" ? value : String(value));

/** The router would read such a number as bytes or seconds, which nobody who types it means. */
export const lacksUnit = ({ kind }, text) => kind in UNITS && Number(text) > 0;

export function worded(value) {
  if (typeof value !== "boolean") return String(value);
  return value ? "on" : "off";
}

export function settingField(setting, { id, draft, error, edit, reset }) {
  const { key, name, kind, help, unset, written, override } = setting;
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
  const withUnit = (unit) => {
    const text = `${value.trim()} ${unit}`;
    return button(text, () => {
      edit(text);
      document.getElementById(id).focus();
    });
  };
  return h(
    "div.setting",
    { key, class: draft !== undefined && "edited" },
    h("label", { for: id }, LABELS[name] ?? name, " ", h("code", key)),
    h("div.row", kind === "switch" && h("span.muted", { "aria-hidden": true }, worded(value)), input),
    h("p.error", { id: `${id}-error` }, error),
    error &&
      lacksUnit(setting, value) &&
      h("div.row.units", { role: "group", "aria-label": "Units" }, UNITS[kind].map(withUnit)),
    override != null &&
      h(
        "div.row.override",
        badge("info", "Overridden"),
        h("span", "configured: ", h("code", worded(written.configured))),
        button("Reset", reset, { class: "end", "aria-label": `Reset ${key}` }),
      ),
    h("p.note", { id: `${id}-help` }, help),
  );
}
