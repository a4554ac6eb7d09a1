// Each view has a URL: #examples?run=0&from=9&to=12.

/** The settings that go along from view to view. */
const CARRIED = ["hide", "counts", "smooth", "colour"];

export function here() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view: view || "overview", params: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(view, params = {}) {
  const carried = Object.entries(here().params).filter(([name]) => CARRIED.includes(name));
  const given = Object.entries({ ...Object.fromEntries(carried), ...params })
    .filter(([, value]) => value != null && value !== "" && value !== false)
    .map(([name, value]) => [name, typeof value === "object" ? JSON.stringify(value) : value]);
  return `#${view}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

/** The present view, with some of its parameters changed. */
export const changed = (params) => link(here().view, { ...here().params, ...params });

export function go(href) {
  location.hash = href;
}

/** Writes a setting into the URL, with no step for Back and no new view. */
export function remember(params) {
  history.replaceState(history.state, "", changed(params));
}

export const numberOf = (param) => (param == null ? null : Number(param));
