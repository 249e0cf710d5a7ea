// What several pages are built from. A tone is "good", "warn", "bad", "info" or "plain".

import { announce, h } from "./dom.js";
import { UNKNOWN, shortDigest, some } from "./format.js";
import { mayOpen, toAdapter, toAgent } from "./links.js";

export function heading(title, ...beside) {
  return h("div.heading", h("h1", title), beside);
}

export function card(title, aside, ...content) {
  return h(
    "section.card",
    { "aria-label": title },
    h("header", h("h2", title), aside && h("div.aside", aside)),
    content,
  );
}

export const link = (href, text) => (mayOpen(href) ? h("a", { href }, text) : h("span", text));
export const badge = (tone, text) => h("span.badge", { class: tone }, text);
export const empty = (title, ...more) => h("div.empty", h("strong", title), h("p", more));
export const agentLink = (name) => (name ? link(toAgent(name), name) : UNKNOWN);
export const digest = (full) => h("code", { title: full }, shortDigest(full));

export function modelLink(model) {
  if (!model) return h("span.muted", "no model");
  return model.startsWith("base:") ? model : link(toAdapter(model), model);
}

export function button(text, onclick, attributes) {
  return h("button", { type: "button", onclick, ...attributes }, text);
}

export function notice(tone, title, detail, action) {
  return h("div.notice", { class: tone }, h("p", h("strong", title), " ", detail), action);
}

export function missingRouters(names) {
  if (!names?.length) return null;
  return notice("warn", "Some requests are left out.", `No answer from ${some(names)}.`);
}

/** Each is [label, value, note]. */
export function figures(...items) {
  const figure = ([label, value, note]) =>
    h("div", h("dt", label), h("dd.value", value), h("dd.note", note));
  return h("dl.figures", items.map(figure));
}

/** Each is [label, value]. Those with no value are left out. */
export function facts(...items) {
  const fact = ([label, value]) => value && h("div", h("dt", label), h("dd", value));
  return h("dl.facts", items.map(fact));
}

/** A column is {title, cell(row), class}. On a narrow screen, each row becomes a block. */
export function table(columns, rows, rowAttributes = () => ({})) {
  const head = (column) => h("th", { scope: "col", class: column.class }, column.title);
  const cell = (row) => (column) =>
    h("td", { class: column.class, "data-title": column.title }, column.cell(row));
  const shown = columns.filter(Boolean);
  return h(
    "div.table",
    h(
      "table",
      h("thead", h("tr", shown.map(head))),
      h("tbody", rows.map((row) => h("tr", rowAttributes(row), shown.map(cell(row))))),
    ),
  );
}

export const widthOf = (part, whole) => `${whole > 0 ? Math.min(part / whole, 1) * 100 : 0}%`;

/** A bar of [colour, amount] pieces, end to end. Its numbers must be given beside it. */
export function bar(whole, ...pieces) {
  const piece = ([colour, amount]) =>
    amount > 0 && h("span", { class: `fill-${colour}`, style: { width: widthOf(amount, whole) } });
  return h("div.meter", { "aria-hidden": true }, pieces.map(piece));
}

export const swatch = (colour, text) => h("span.keyed", h(`i.fill-${colour}`), text);

/** One of several. Each option is [value, text]. */
export function choice(label, options, chosen, choose) {
  const option = ([value, text]) =>
    button(text, () => choose(value), { "aria-pressed": value === chosen });
  return h("div.choice", { role: "group", "aria-label": label }, options.map(option));
}

/** The box that `/` goes to. */
export function searchBox(label, attributes) {
  const input = h("input", {
    type: "search",
    placeholder: label,
    autocomplete: "off",
    spellcheck: "false",
    "aria-label": label,
    "aria-keyshortcuts": "/",
    ...attributes,
  });
  return h("div.search", input, h("kbd", { "aria-hidden": true }, "/"));
}

/** Text to paste elsewhere, with a button that copies it. */
export function snippet(label, text) {
  async function copy({ currentTarget: pressed }) {
    // Over plain HTTP only localhost has a clipboard, so the text is selected as well.
    getSelection().selectAllChildren(pressed.closest(".snippet").querySelector("pre"));
    const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    pressed.dataset.said = isCopied || document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    announce(pressed.dataset.said);
    setTimeout(() => delete pressed.dataset.said, 2000);
  }
  return h(
    "div.snippet",
    h("div.row", h("h3", label), button("Copy", copy, { "aria-label": `Copy: ${label}` })),
    h("pre", text),
  );
}
