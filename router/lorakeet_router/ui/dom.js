// Pages describe what they show, and `render` changes only what differs. So a poll leaves focus,
// typing, selection and scroll alone. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const LIVE_PROPERTIES = ["value", "checked"];
const drawn = new WeakMap();

class Description {
  constructor(tag, attributes, children) {
    Object.assign(this, { tag, attributes, children });
  }
}

/** `h("a.quiet", {href}, "text")`. Give `key` to the items of a list whose order may change. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? { ...children.shift() } : {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return new Description(tag, attributes, children);
}

export function render(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, children);
  // A node that moves among its siblings loses the focus.
  if (document.activeElement === document.body) focused?.focus({ preventScroll: true });
}

export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

/** For screen readers. */
export function announce(text) {
  document.getElementById("announcer").textContent = text;
}

// Absent children keep their place in the count, so that one's coming does not remake the rest.
function* keyed(children, prefix = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* keyed(child, `${prefix}${index}.`);
    else if (child instanceof Description) {
      yield [`${prefix}${child.attributes.key ?? index} ${child.tag}`, child];
    } else if (child || child === 0) yield [`${prefix}${index}`, String(child)];
  }
}

function patchChildren(parent, children) {
  const wanted = new Map(keyed(children));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = drawn.get(node)?.key;
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(child, parent);
    if (child instanceof Description) patchElement(node, child);
    else patchText(node, child);
    drawn.set(node, { key, attributes: child.attributes });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(child, parent) {
  if (!(child instanceof Description)) return document.createTextNode(child);
  return child.tag === "svg" || parent.namespaceURI === SVG
    ? document.createElementNS(SVG, child.tag)
    : document.createElement(child.tag);
}

function patchText(node, text) {
  if (node.data === text) return;
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else if (!isSelected(node)) node.data = text;
}

function patchElement(element, { attributes, children }) {
  const before = drawn.get(element)?.attributes ?? {};
  patchChildren(element, children);
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (LIVE_PROPERTIES.includes(name)) {
      if (element[name] !== value) element[name] = value;
    } else if (name === "key" || value === before[name]) continue;
    else if (name.startsWith("on")) element[name] = value ?? null;
    else if (name === "style") patchStyle(element, before.style ?? {}, value ?? {});
    else if (value == null) element.removeAttribute(name);
    else if (typeof value === "boolean" && !name.startsWith("aria-")) {
      element.toggleAttribute(name, value);
    } else element.setAttribute(name, value);
  }
}

// The content security policy forbids the style attribute, but not this.
function patchStyle(element, before, after) {
  for (const name of Object.keys({ ...before, ...after })) {
    if (before[name] !== after[name]) element.style.setProperty(name, after[name] ?? "");
  }
}
