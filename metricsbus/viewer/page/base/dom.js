// Builds the page's elements. Text from a run reaches the page only as text nodes.

/** h("a.button", {href}, "Open"). Children may be nested lists; null and false are skipped. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") for (const rule of Object.entries(value)) node.style.setProperty(...rule);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

/** Replaces a node's children. If they are the same nodes they stay put, and so keep their focus and hover. */
export function fill(node, ...children) {
  const nodes = children
    .flat(Infinity)
    .filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : document.createTextNode(visible(String(child)))));
  if (nodes.length !== node.childNodes.length || nodes.some((child, i) => child !== node.childNodes[i])) {
    node.replaceChildren();
    for (const child of nodes) node.append(child);
  }
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
}

/** Spells out control codes, direction overrides and lone surrogates, as the other outputs do. */
export function visible(text) {
  return text.replace(/(?![\t\n])[\p{Cc}\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu, (mark) => {
    const code = mark.charCodeAt(0).toString(16);
    return mark === "\r" ? "\\r" : code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

export const unique = (items) => [...new Set(items)];

/** The value under `key`, which `make` supplies the first time. */
export function cached(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

export function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) cached(groups, keyOf(item), () => []).push(item);
  return groups;
}
