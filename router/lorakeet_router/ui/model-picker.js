// A box that finds one model among thousands.

import { h } from "./dom.js";
import { count } from "./format.js";
import { matching } from "./search.js";

const MOST_OPTIONS = 30;

/** Returns its view, a function of the models' names and the chosen one. */
export function modelPicker(redraw, choose) {
  let typed = null;
  let isOpen = false;
  let active = 0;
  let hasMoved = false;

  function open(text = null) {
    [typed, isOpen, active, hasMoved] = [text, true, 0, false];
    redraw();
  }

  function close(name) {
    [typed, isOpen] = [null, false];
    if (name) choose(name);
    redraw();
  }

  return (names, chosen) => {
    const found = isOpen ? matching(names, typed ?? "", (name) => name) : [];
    // A whole name must win over the longer ones that contain it.
    const wanted = typed?.trim();
    const rank = (name) => (name === wanted ? 2 : Number(name.endsWith(`/${wanted}`)));
    const options = found.toSorted((a, b) => rank(b) - rank(a)).slice(0, MOST_OPTIONS);
    // A name that matches nothing is kept, since it may be an alias.
    const match = options[active] ?? wanted;

    function onkeydown(event) {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (step && !isOpen) open();
      else if (step) {
        active = (active + step + options.length) % options.length || 0;
        hasMoved = true;
        redraw();
        document.getElementById(`model-${active}`)?.scrollIntoView({ block: "nearest" });
      } else if (event.key === "Enter" && isOpen) close(match);
      else if (event.key === "Escape") close();
      else return;
      event.preventDefault();
    }

    const option = (name, at) => {
      const attributes = { id: `model-${at}`, role: "option", "aria-selected": at === active };
      return h("li", { ...attributes, onclick: () => close(name) }, name);
    };
    const input = h("input", {
      id: "model",
      value: typed ?? chosen ?? "",
      role: "combobox",
      autocomplete: "off",
      spellcheck: "false",
      "aria-keyshortcuts": "/",
      "aria-autocomplete": "list",
      "aria-controls": "models",
      "aria-expanded": isOpen,
      "aria-activedescendant": options.length ? `model-${active}` : null,
      oninput: (event) => open(event.target.value),
      onclick: (event) => {
        if (isOpen) return;
        event.target.select();
        open();
      },
      onblur: () => isOpen && close((wanted || hasMoved) && match),
      onkeydown,
    });
    const rest = found.length - options.length;
    return h(
      "div.field.picker",
      h("label", { for: "model" }, "Model"),
      input,
      h(
        "div.options",
        // Else the box would lose the focus, and close the list before the click.
        { hidden: !isOpen, onmousedown: (event) => event.preventDefault() },
        h("ul", { id: "models", role: "listbox", tabindex: -1 }, options.map(option)),
        rest > 0 && h("p.note", `Type to search ${count(rest)} more`),
        !found.length && h("p.note", "No model matches"),
      ),
    );
  };
}
