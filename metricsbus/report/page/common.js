// Text from a run reaches the page only as text nodes, or escaped for Plotly.

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(typeof child === "string" ? visible(child) : child);
  return node;
}

// Spells out control codes, direction overrides and lone surrogates, as the other outputs do.
function visible(text) {
  return text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu, (mark) => {
    const code = mark.charCodeAt(0).toString(16);
    return mark === "\r" ? "\\r" : code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

function number(value, digits = 4) {
  if (value === null) return "not finite";
  if (Number.isInteger(value)) return Math.abs(value) < 1e21 ? value.toLocaleString("en-US") : String(value);
  return Math.abs(value) < 1e-4 ? value.toExponential(2) : String(Number(value.toPrecision(digits)));
}

async function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

const unique = (items) => [...new Set(items)];

function showTab(name) {
  for (const tab of document.querySelectorAll("[data-tab]")) {
    tab.setAttribute("aria-selected", tab.dataset.tab === name);
    byId(tab.dataset.tab).hidden = tab.dataset.tab !== name;
  }
  byId("chart-tools").hidden = name === "samples";
  scrollTo(0, 0);
}
