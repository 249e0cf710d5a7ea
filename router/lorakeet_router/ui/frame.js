// What surrounds every page: the tabs, whose view it is, and the problems.

import { isReader, isTenant, viewer } from "./api.js";
import { h, render } from "./dom.js";
import { plural } from "./format.js";
import { mayOpen } from "./links.js";
import { button, link } from "./parts.js";
import { signOut, token } from "./token.js";

const TABS = ["", "adapters", "requests", "settings", "playground"];

function tabs(current) {
  const home = isTenant() ? "Overview" : "Fleet";
  const tab = (name) =>
    h(
      "a",
      { key: name, href: `#/${name}`, "aria-current": name === current ? "page" : null },
      name ? name[0].toUpperCase() + name.slice(1) : home,
    );
  return TABS.filter((name) => mayOpen(`#/${name}`)).map(tab);
}

function whose({ role, tenant }) {
  if (role === "anonymous") return null;
  const name = isReader() ? "Read-only" : "Admin";
  return [h("span", tenant && "Tenant ", h("b", tenant ?? name)), button("Sign out", signOut)];
}

/** A file that cannot be read may be why any page lacks what one came for. */
function problemList({ problems, problemCount }) {
  const rest = problemCount - problems.length;
  return (
    problemCount > 0 &&
    h(
      "ul",
      problems.map(({ where, message }) => h("li", h("strong", `${where}:`), " ", message)),
      rest > 0 && h("li", link("#/", plural(rest, "more problem"))),
    )
  );
}

export function drawFrame({ tab, showsProblems }) {
  const known = viewer();
  render(document.querySelector("#top nav"), known && tabs(tab));
  render(document.getElementById("viewer"), known && token() && whose(known));
  render(document.getElementById("problems"), known && showsProblems && problemList(known));
}
