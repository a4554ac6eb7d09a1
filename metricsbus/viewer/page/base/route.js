// Each view has a URL: #examples?run=0&from=9&to=12.

export function here() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view: view || "overview", params: Object.fromEntries(new URLSearchParams(query)) };
}

/** Only the choice of runs goes along from view to view. */
export function link(view, params = {}) {
  const given = Object.entries({ hide: here().params.hide, ...params })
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

/** Builds the present view again, from the data as it is now. */
export function refresh() {
  dispatchEvent(new Event("refresh"));
}

export const numberOf = (param) => (param == null ? null : Number(param));
