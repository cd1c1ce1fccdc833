// All monitors at a glance, worst first.
import { sparkRange, sparkline } from "./charts.js";
import { element, fill, table } from "./dom.js";
import { count, duration, percent, score } from "./format.js";
import { STATES, isOld, showStatus } from "./standing.js";
import { link } from "./view.js";

const SLOW_LABELS_S = 600;
const pill = ({ state }) => element("span", { className: `pill ${STATES[state][1]}` }, STATES[state][0]);

function named(monitor) {
  const [problem] = Object.values(monitor.problems);
  const name = element("b", { className: "clip", title: monitor.name }, monitor.name);
  return link({ monitor: monitor.name }, {}, name, problem && element("span", { className: "note clip", title: problem }, problem));
}

function scored(monitor) {
  const title = [monitor.of, monitor.provisional && "provisional", isOld(monitor) && "not current"].filter(Boolean).join(", ");
  const className = isOld(monitor) ? "old" : "fell" in monitor.problems ? "bad" : "";
  return element("span", { title, className }, score(monitor.score), monitor.score_age && element("span", { className: "note clip" }, monitor.score_age));
}

export function showOverview(monitors) {
  const troubled = monitors.filter(({ state }) => STATES[state][1] === "bad" || STATES[state][1] === "warn");
  const healthy = monitors.filter(({ state }) => state === "ok");
  const summary = troubled.length ? `${troubled.length} of ${monitors.length} need a look` : `${healthy.length} of ${monitors.length} are well`;
  showStatus(summary, STATES[monitors[0].state][1]);
  // Where labels are slow, the score is older than the rows.
  const scoreAge = ({ age, score_age: own }) => own > 2 * age + SLOW_LABELS_S && `${duration(own)} ago`;
  const rows = monitors.map((monitor) => ({ ...monitor, as_of: null, age: duration(monitor.age), score_age: scoreAge(monitor) }));
  fill("monitor-table", rows, () => table([
    ["", "state", pill],
    ["Monitor", "name", named],
    ["R²", "", scored],
    ["Before", "wide", (row) => score(row.reference_score)],
    ["Trend", "wide", (row) => sparkline(row.trend, sparkRange(row.trend, "r2"))],
    ["Age", "", (row) => element("span", { className: "stale" in row.problems ? "warn" : "" }, row.age)],
    ["Labelled", "wide", (row) => percent(row.coverage)],
    ["Alerts", "wide", (row) => element("span", { className: row.alerts.length ? "bad" : "" }, count(row.alerts.length))],
  ], rows));
}
