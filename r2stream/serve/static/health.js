// What became of every record, and the alerts' history.
import { byId, details, element, facts, fill, note } from "./dom.js";
import { count, duration, percent } from "./format.js";
import { link } from "./view.js";

const SHOWN_EVENTS = 6;
const capital = (text) => text[0].toUpperCase() + text.slice(1);

function sideOf(side, { counts, unmatched_ids: unmatched }) {
  const own = Object.entries(counts).filter(([name]) => name.startsWith(`${side}.`)).map(([name, value]) => [name.split(".")[1], value]);
  const rejected = own.reduce((sum, [name, value]) => sum + (name === "rejected" ? value : 0), 0);
  const outcomes = [...own.filter(([name]) => name !== "rejected"), ["rejected", rejected]];
  const ids = unmatched[side] ?? [];
  const made = element("div", {},
    element("h3", {}, capital(side)),
    element("dl", { className: "facts" }, ...facts(outcomes.map(([name, value]) => [capital(name), count(value)]))),
    ids.length > 0 && note(`Some ids with no ${side === "labels" ? "prediction" : "label"} so far: ${ids.map((id) => JSON.stringify(id)).join(", ")}`));
  made.dataset.side = side;
  return made;
}

function rejectOf({ side, cause, meaning, count: many, examples }) {
  const shown = examples.map(({ place, record }) => element("pre", {}, `${place}\n${record}`));
  return details(`${side} ${cause}`, `${count(many)} ${side}: ${meaning}`, ...shown);
}

export function showHealth({ health, about, standing }) {
  byId("health").hidden = !health;
  if (!health) return;
  const vitals = [
    ["Rows a second", count(standing.is_running ? health.rows_per_second : null)],
    ["Lag, in records", count(standing.is_running ? health.lag_records : null)],
    ...(about.joined ? [
      ["Labelled, in all", percent(health.coverage)],
      ["Label delay, median", duration(health.label_delay_median_seconds)],
      ["99th percentile", duration(health.label_delay_p99_seconds)],
    ] : []),
  ];
  fill("vitals", vitals, () => facts(vitals));
  fill("sides", [health.counts, health.unmatched_ids], () => (about.joined ? ["predictions", "labels"] : ["rows"]).map((side) => sideOf(side, health)));
  fill("warnings", [health.warnings, health.notices], () => [
    ...health.warnings.map((text) => element("p", { className: "banner warn" }, text)),
    ...health.notices.map((text) => note(text)),
  ]);
  fill("rejects", health.rejects, () => (health.rejects.length ? health.rejects.map(rejectOf) : [note("None.")]));
}

function eventOf({ time, state, title, detail, view }) {
  const heading = link(view, { className: "clip", title }, element("b", { className: state === "firing" ? "bad" : "good" }, state), ` ${title}`);
  return element("div", { className: "event" }, heading, note(`${time}: ${detail}`));
}

export function showAlertLog({ alerts: { recent, rules }, standing }) {
  const older = recent.slice(SHOWN_EVENTS);
  const watching = standing.is_running ? "Watching" : "No run is watching now. The last had";
  fill("alerts", [recent, rules, watching], () => [
    ...recent.slice(0, SHOWN_EVENTS).map(eventOf),
    older.length > 0 && details("older", `${older.length} earlier`, ...older.map(eventOf)),
    note(rules.length ? `${watching}: ${rules.join(", ")}.` : "No rules are set. Try --alert 'r2<0.8' or --alert-drift."),
  ]);
}
