import { isSuspended, isUnready, pinBadge, readyBadge } from "./adapter-state.js";
import { listAdapters } from "./api.js";
import { h } from "./dom.js";
import { bytes, count, some } from "./format.js";
import { rememberQuery } from "./links.js";
import {
  button, choice, digest, empty, heading, missingRouters, modelLink, searchBox, table,
} from "./parts.js";
import { matching } from "./search.js";
import { ORDERS, Usage } from "./usage.js";

const PAGE_ROWS = 50;
const FILTERS = new Map([
  ["", ["All", () => true]],
  ["unready", ["Not ready", isUnready]],
  ["suspended", ["Suspended", isSuspended]],
  ["unmet", ["Pin unmet", (adapter) => adapter.pin === "unmet"]],
  ["pinned", ["Pinned", (adapter) => adapter.pin === "pinned"]],
  ["canary", ["Canary", (adapter) => adapter.canary]],
  ["activated", ["Activated", (adapter) => adapter.activated]],
]);
const ACTIVATED = h("div.note", "activated");
const VIEWS = [["status", "Status"], ["usage", "Usage"]];
const STATUS_COLUMNS = [
  { title: "State", cell: readyBadge },
  { title: "Pin", cell: pinBadge },
  { title: "Why", class: "wide prose", cell: (row) => row.message },
  { title: "Revision", cell: (row) => row.revision && digest(row.revision) },
  {
    title: "Canary",
    class: "tight",
    cell: ({ canary }) => canary && [digest(canary.revision), ` at ${canary.percent}%`],
  },
  {
    title: "Size",
    class: "number",
    cell: (row) => [row.deviceBytes && bytes(row.deviceBytes), row.activated && ACTIVATED],
  },
  { title: "Priority", class: "number", cell: (row) => row.priority },
  { title: "Pool", class: "tight", cell: (row) => row.pool },
];

const byName = new Intl.Collator("en", { numeric: true }).compare;
const urgency = (adapter) => (isUnready(adapter) ? 2 : Number(adapter.pin === "unmet"));
const searchable = (row) =>
  [
    row.name, row.aliases?.join(" "), row.pool, row.reason, row.pinReason, row.message,
    row.revision, row.canary?.revision,
  ].join(" ");

export function adaptersPage({ query, redraw, reload }) {
  const state = {
    q: query.get("q") ?? "",
    show: FILTERS.has(query.get("show")) ? query.get("show") : "",
    // With an order, the page shows each adapter's usage in place of its status.
    sort: ORDERS.has(query.get("sort")) ? query.get("sort") : "",
    page: Math.max(Number.parseInt(query.get("page")) || 1, 1),
  };
  const usage = new Usage();
  let listed, sorted, found;

  function find() {
    found = matching(sorted, state.q, searchable);
    if (state.sort) found = usage.sorted(found, state.sort);
  }

  function change(changes) {
    Object.assign(state, { page: 1 }, changes);
    find();
    rememberQuery({ ...state, page: state.page > 1 && state.page });
    redraw();
  }

  function changeView(view) {
    change({ sort: view === "usage" ? state.sort || "requests" : "" });
    reload();
  }

  function name(row) {
    const aliases = state.q.trim() ? matching(row.aliases ?? [], state.q, String) : [];
    return [modelLink(row.name), aliases.length > 0 && h("div.note", `also ${some(aliases)}`)];
  }

  function list(rows) {
    if (state.sort && !usage.isLoaded) return h("p.loading", "Loading…");
    const columns = [
      { title: "Adapter", class: "lead name", cell: name },
      ...(state.sort ? usage.columns() : STATUS_COLUMNS),
    ];
    return table(columns, rows, (row) => ({ key: row.name }));
  }

  function usageControls() {
    const orders = [...ORDERS].map(([order, [label]]) => [order, label]);
    return [
      h(
        "div.row",
        h("span.muted", "Sort by"),
        choice("Sort by", orders, state.sort, (sort) => change({ sort })),
        usage.isLoaded && usage.note(),
      ),
      missingRouters(usage.missingRouters),
    ];
  }

  function pager(page, total) {
    const last = Math.ceil(total / PAGE_ROWS);
    // A button that is truly disabled would drop the keyboard's focus.
    const turn = (text, to) => {
      const exists = to >= 1 && to <= last;
      return button(text, () => exists && change({ page: to }), { "aria-disabled": !exists });
    };
    const range = `${count((page - 1) * PAGE_ROWS + 1)}–${count(Math.min(page * PAGE_ROWS, total))}`;
    return h(
      "div.row.end",
      h("span.muted", { role: "status" }, total ? `${range} of ${count(total)}` : "None"),
      last > 1 && [turn("Previous", page - 1), turn("Next", page + 1)],
    );
  }

  function nothing() {
    if (sorted.length) return empty("No adapter matches", "Try fewer words, or another filter.");
    return empty("No adapters yet", "Apply one with kubectl, or give its file to lorakeet up.");
  }

  return {
    title: "Adapters",
    async load() {
      const [latest, hasNewUsage] = await Promise.all([listAdapters(), state.sort && usage.load()]);
      if (latest !== listed) {
        sorted = latest.toSorted((a, b) => urgency(b) - urgency(a) || byName(a.name, b.name));
      }
      if (latest !== listed || hasNewUsage) find();
      listed = latest;
    },
    shown() {
      if (query.has("search")) document.querySelector("input[type=search]").focus();
    },
    view() {
      const rows = found.filter(FILTERS.get(state.show)[1]);
      const page = Math.max(Math.min(state.page, Math.ceil(rows.length / PAGE_ROWS)), 1);
      const shown = rows.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS);
      const option = ([value, [text, holds]]) => [
        value,
        [text, " ", h("small", count(found.filter(holds).length))],
      ];
      return [
        heading(
          "Adapters",
          choice("View", VIEWS, state.sort ? "usage" : "status", changeView),
          !state.sort && h("span.muted", "Those that need attention come first"),
        ),
        h(
          "div.row",
          searchBox("Search adapters", {
            value: state.q,
            oninput: (event) => change({ q: event.target.value }),
          }),
          choice("Show", [...FILTERS].map(option), state.show, (show) => change({ show })),
          pager(page, rows.length),
        ),
        state.sort && usageControls(),
        h("div.card", rows.length ? list(shown) : nothing()),
      ];
    },
  };
}
