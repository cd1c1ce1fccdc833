// The pickers, and the chips that undo a choice.
import { byId, element, fill, fillSelect } from "./dom.js";
import { segmentName } from "./format.js";
import { toggleCompared } from "./segments.js";
import { UNPINNED, asFilter, change, filter, view } from "./view.js";

const SECONDS = { "10s": 10, "30s": 30, "1m": 60, "5m": 300, "15m": 900, "1h": 3600, "6h": 21600, "1d": 86400, "7d": 604800, "30d": 2592000, "90d": 7776000 };
const MAX_STEPS = 1e5;
const TYPING_MS = 200;

// Each is [its name, its label, how many steps it has].
function lengthsOf({ in_rows: inRows, step, step_length: stepLength }) {
  if (inRows) return [1, 2, 5, 10, 50, 100, 1000].map((steps) => [String(steps * stepLength), `${steps * stepLength} rows`, steps]);
  const months = step.endsWith("mo") && [1, 3, 6, 12, 24].map((steps) => [`${steps * parseInt(step)}mo`, steps]);
  const named = months || Object.entries(SECONDS).map(([name, seconds]) => [name, (seconds * 1e6) / stepLength]);
  return named.map(([name, steps]) => [name, name, steps]);
}

function showLengths(about, now) {
  const lengths = lengthsOf(about);
  const ranges = lengths.filter(([, , steps]) => steps >= 5).map(([name, label]) => [name, `last ${label}`]);
  fillSelect("range", [["", "recent"], ...ranges, ["all", "everything"]], now.has("since") ? "chosen" : (now.get("last") ?? ""));
  fillSelect("window", lengths.filter(([, , steps]) => Number.isInteger(steps) && steps <= MAX_STEPS), now.get("window") ?? about.window);
  const earlier = about.in_rows || about.step_length > 86400e6 ? [] : [["1d", "a day earlier"], ["7d", "a week earlier"]];
  const references = [["", "before the change"], ["start", "the range's start"], ["previous", "the window before"], ...earlier];
  fillSelect("reference", references, now.has("reference_since") ? "the alert's" : (now.get("reference") ?? ""));
}

function showChips(now) {
  const without = (field) => Object.fromEntries(Object.entries(filter()).filter(([name]) => name !== field));
  const chips = [
    ...Object.entries(filter()).map(([field, value]) => [`${field}=${value ?? "(none)"}`, () => change({ filter: asFilter(without(field)) })]),
    ...now.getAll("compare").map((text) => [`line: ${segmentName(JSON.parse(text))}`, () => toggleCompared(text)]),
    ...(now.has("since") ? [["zoomed", () => change({ since: null, until: null })]] : []),
  ];
  fill("chips", chips.map(([text]) => text), () => chips.map(([text, onclick]) =>
    element("button", { onclick, title: `Remove ${text}` }, element("span", { className: "clip" }, text), "✕")));
}

export function showControls({ about, score }) {
  const now = view();
  for (const label of document.querySelectorAll(".windowed")) label.hidden = !about.step;
  if (about.step) showLengths(about, now);
  fillSelect("figure", Object.entries(about.figures), score.figure);
  const zones = new Set([about.timezone, Intl.DateTimeFormat().resolvedOptions().timeZone, "UTC"]);
  fillSelect("zone", [...zones].map((zone) => [zone, zone]), about.zone);
  byId("group-label").hidden = about.by.length < 2;
  fillSelect("group", [["", about.by.join(" and ")], ...about.by.map((field) => [field, field])], now.get("by") ?? "");
  if (document.activeElement !== byId("search")) byId("search").value = now.get("search") ?? "";
  showChips(now);
}

const CHANGES = {
  figure: (figure) => ({ figure, sort: null }),
  range: (last) => ({ last, since: null, until: null, ...UNPINNED }),
  window: (window) => ({ window, span: null }),
  reference: (reference) => ({ reference, reference_since: null, reference_until: null }),
  zone: (zone) => ({ zone }),
  group: (by) => ({ by, compare: null }),
};
for (const [id, changes] of Object.entries(CHANGES)) byId(id).onchange = ({ target }) => change(changes(target.value));

byId("to-now").onclick = () => change({ ...UNPINNED, since: null, until: null, window: null });

let typing;
byId("search").oninput = ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => change({ search: target.value }, "replaceState"), TYPING_MS);
};
