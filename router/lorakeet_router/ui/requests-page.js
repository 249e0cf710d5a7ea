import { h } from "./dom.js";
import { rememberQuery, toRequest } from "./links.js";
import { button, choice, empty, heading, link, missingRouters, searchBox } from "./parts.js";
import { RequestList } from "./request-list.js";

const VIEWS = [["recent", "Recent"], ["slowest", "Slowest"], ["failed", "Failed"]];
const FEW_ROWS = 50;
const MOST_ROWS = 200;

function openRequest(event) {
  event.preventDefault();
  const id = new FormData(event.target).get("id").trim();
  if (id) location.hash = toRequest(id);
}

export function requestsPage({ query, redraw, reload }) {
  const list = new RequestList();
  const [show] = VIEWS.find(([name]) => name === query.get("show")) ?? VIEWS[0];
  const state = { show, model: query.get("model") };
  let limit = FEW_ROWS;

  function change(changes) {
    rememberQuery(Object.assign(state, changes));
    redraw();
    reload();
  }

  function nothing() {
    if (state.show === "failed") return empty("No failed requests");
    return empty("No requests yet", "Send one from the ", link("#/playground", "playground"), ".");
  }

  function showMore() {
    limit = MOST_ROWS;
    reload();
  }

  function cutNote() {
    const kind = state.show === "slowest" ? "slowest" : "latest";
    const more =
      limit < MOST_ROWS
        ? button(`Show up to ${MOST_ROWS}`, showMore)
        : "Open any other by its id, or start from its adapter's page.";
    return h("footer", h("div.row", h("span", `Only the ${kind} ${limit} are shown.`), more));
  }

  return {
    title: "Requests",
    load: () => list.load({ ...state, limit }),
    view: () => [
      heading("Requests", h("span.muted", "Open one to see where its time went")),
      missingRouters(list.missingRouters),
      h(
        "div.row",
        choice("Show", VIEWS, state.show, (show) => change({ show })),
        state.model &&
          button(`Only ${state.model} ×`, () => change({ model: null }), {
            "aria-label": `Only ${state.model}: show every model`,
          }),
        list.heldNote(),
        h(
          "form.row.end",
          { onsubmit: openRequest },
          searchBox("Request id", { name: "id", placeholder: "x-request-id, its start, or chatcmpl-…" }),
          h("button", "Open"),
        ),
      ),
      h("div.card", list.view(nothing()), list.hasMore && cutNote()),
    ],
  };
}
