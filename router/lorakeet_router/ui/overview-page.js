// A tenant's first page, in the place of Fleet.

import { isUnready } from "./adapter-state.js";
import { listAdapters, viewer } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { card, empty, figures, heading, link, missingRouters, notice } from "./parts.js";
import { RequestList } from "./request-list.js";
import { Traffic } from "./traffic.js";

export function overviewPage({ redraw }) {
  const traffic = new Traffic(redraw);
  const requests = new RequestList();
  let adapters;

  function brief(tone, amount, text, filter) {
    return amount > 0 && notice(tone, text, null, link(`#/adapters?show=${filter}`, "See why"));
  }

  return {
    title: "Overview",
    async load() {
      const loads = [listAdapters(), traffic.load(), requests.load({ limit: 10 })];
      [adapters] = await Promise.all(loads);
    },
    view() {
      const having = (holds) => adapters.filter(holds).length;
      const unready = having(isUnready);
      const unmet = having((adapter) => adapter.pin === "unmet");
      return [
        heading(
          "Overview",
          h("span.muted", `Adapters of ${viewer().tenant}, and requests made with its keys`),
          h("span.muted.end", "Last 15 minutes"),
        ),
        unready + unmet > 0 &&
          h(
            "div.briefs",
            brief("bad", unready, `${plural(unready, "adapter")} not ready`, "unready"),
            brief("warn", unmet, `${plural(unmet, "pin")} unmet`, "unmet"),
          ),
        missingRouters(traffic.missingRouters),
        figures(...traffic.headlines(), [
          "Adapters ready",
          [count(having((adapter) => adapter.ready)), h("small", ` of ${count(adapters.length)}`)],
          `${count(having((adapter) => adapter.pin === "pinned"))} pinned`,
        ]),
        traffic.charts(),
        card(
          "Recent requests",
          [requests.heldNote(), link("#/requests", "See more")],
          requests.view(empty("No recent requests")),
        ),
      ];
    },
  };
}
