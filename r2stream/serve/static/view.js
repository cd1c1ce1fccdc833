// The view, which lives in the URL. The server resolves it.
import { element } from "./dom.js";

export const isReport = document.body.classList.contains("report");
export const view = () => new URLSearchParams(location.search);
export const filter = () => JSON.parse(view().get("filter") ?? "{}");
export const asFilter = (selection) => (Object.keys(selection).length ? JSON.stringify(selection) : null);

// Changes that let the period and its reference be chosen anew.
export const UNPINNED = { at: null, span: null, reference_since: null, reference_until: null };

function addressWith(changes, from) {
  const next = new URLSearchParams(from);
  next.delete("offset");
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat()) if (value != null && value !== "") next.append(name, value);
  }
  return `?${next}`;
}

function go(address, how = "pushState") {
  history[how](null, "", address);
  dispatchEvent(new Event("viewchange"));
}

export const change = (changes, how) => go(addressWith(changes, view()), how);

// To a view of its own, which keeps only the monitor and the zone of this one.
export function link(parameters, properties, ...children) {
  if (isReport) return element("span", properties, ...children);
  const href = addressWith(parameters, [...view()].filter(([name]) => name === "monitor" || name === "zone"));
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(href);
    scrollTo(0, 0);
  };
  return element("a", { ...properties, href, onclick }, ...children);
}

export const narrowTo = (selection) => change({ filter: asFilter({ ...filter(), ...selection }), compare: null, search: null, by: null });
