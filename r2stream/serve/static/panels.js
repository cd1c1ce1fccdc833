// The panels that are text and tables.
import { drawCauses, scoreRange, sparkline } from "./charts.js";
import { amount, byId, count, duration, element, fill, localTime, percent, periodText, score, segmentName, table } from "./dom.js";

const MAX_BANNERS = 3;
const note = (text) => element("p", { className: "note" }, text);
const featureText = ({ features }) =>
  Object.entries(features).filter(([, value]) => value != null).map(([name, value]) => `${name}=${value}`).join(", ");

export function showExplanation(found, problem) {
  byId("sentence").textContent = found?.sentence ?? problem;
  byId("periods").textContent = found
    ? `${periodText(found.period)} (${count(found.period.n)} rows${found.period.provisional ? ", provisional" : ""}), against ${periodText(found.reference)} (${count(found.reference.n)} rows).`
    : "";
  byId("why-detail").hidden = found?.period.r2 == null || found.reference.r2 == null;
  if (!byId("why-detail").hidden) drawCauses(found);
  const rows = found?.worst_rows ?? [];
  fill("worst", rows, () => table([
    ["Row", "name", (row) => element("span", { title: `${row.place}, ${localTime(row.time) ?? ""}` }, row.place)],
    ["Segment", "name wide", (row) => segmentName(row.select)],
    ["True", "", (row) => amount(row.y_true)],
    ["Predicted", "", (row) => amount(row.y_pred)],
    ...(rows.some(featureText) ? [["Features", "name wide", (row) => element("span", { title: featureText(row) }, featureText(row))]] : []),
  ], rows));
}

export function showSegments(found, compared, onFilter, onCompare) {
  const rows = found?.segments ?? [], range = scoreRange(rows.flatMap((row) => row.sparkline));
  const change = ({ r2, reference_r2, r2_low, r2_high }) => {
    if (r2 == null || reference_r2 == null) return "–";
    const className = r2_high != null && r2_high < reference_r2 ? "bad" : r2_low > reference_r2 ? "good" : "";
    return element("span", { className }, `${r2 >= reference_r2 ? "+" : ""}${score(r2 - reference_r2)}`);
  };
  const share = (value) => {
    const bar = element("i");
    bar.style.width = `${100 * value}%`;
    return element("span", {}, percent(value), element("span", { className: "share wide" }, bar));
  };
  const box = (row) => element("input", {
    type: "checkbox", ariaLabel: `Compare ${row.name}`, checked: compared.includes(JSON.stringify(row.select)), onchange: () => onCompare(row.select),
  });
  fill("segment-table", [rows, compared], () => table([
    ["", "", box],
    ["Segment", "name", (row) => element("button", { title: row.name, onclick: () => onFilter(row.select) }, segmentName(row.select))],
    ["R²", "", (row) => (row.r2 == null ? element("span", { className: "warn" }, row.status.replaceAll("_", " ")) : score(row.r2))],
    ["Change", "wide", change],
    ["Trend", "", (row) => sparkline(row.sparkline, range)],
    ["Squared error", "", (row) => share(row.error_share)],
    ["Rows", "wide", (row) => element("span", {}, count(row.n), row.skipped ? element("span", { className: "bad" }, ` (${count(row.skipped)} skipped)`) : null)],
  ], rows));
  const shown = found && found.count > rows.length ? `The worst ${rows.length} of ${count(found.count)}. ` : "";
  byId("segment-note").textContent = found ? `${shown}For ${periodText(found)}. Click a name to filter; tick several to overlay them.` : "";
}

export function showHealth(health, isRunning, onFilter) {
  const { counts, alerts, rejects, warnings } = health, isJoin = "predictions.read" in counts;
  const both = (name) => count((counts[`predictions.${name}`] ?? 0) + (counts[`labels.${name}`] ?? 0));
  const vitals = [
    ["Rows a second", isRunning ? count(health.rows_per_second) : "–"],
    ["Lag, in records", count(health.lag_records)],
    [isJoin ? "Predictions" : "Rows read", count(counts["rows.read"] ?? counts["predictions.read"] ?? 0)],
    ...(isJoin ? [
      ["Label coverage", percent(health.coverage)], ["Waiting", count(counts["predictions.waiting"])], ["Expired", both("expired")],
      ["Orphans", both("orphans")], ["Duplicates", both("duplicates")], ["Corrections", both("corrections")],
      ["Label delay, median", duration(health.label_delay_median_seconds)], ["99th percentile", duration(health.label_delay_p99_seconds)],
    ] : []),
  ];
  fill("vitals", vitals, () => vitals.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
  fill("warnings", warnings, () => warnings.map((text) => element("p", { className: "banner warn" }, text)));
  const opened = [...byId("rejects").querySelectorAll("details[open]")].map((details) => details.title);
  fill("rejects", rejects, () => (rejects.length ? rejects.map(({ side, cause, meaning, count: many, examples }) =>
    element("details", { title: `${side} ${cause}`, open: opened.includes(`${side} ${cause}`) }, element("summary", {}, `${count(many)} ${side}: ${meaning}`),
      ...examples.map(({ place, record }) => element("pre", {}, `${place}\n${record}`)))) : [note("None.")]));
  fill("alerts", [alerts, isRunning], () => [
    ...alerts.recent.slice(0, 8).map(({ time, state, title, detail }) =>
      element("p", { title: detail }, `${localTime(time).slice(0, 19)} `, element("b", { className: state === "firing" ? "bad" : "good" }, state), ` ${title}`)),
    note(alerts.rules.length ? `${isRunning ? "Watching" : "No run is watching now. The last had"}: ${alerts.rules.join(", ")}.` : "No rules are set. Try --alert 'r2<0.8' or --alert-drift."),
  ]);
  const more = alerts.firing.length - MAX_BANNERS;
  fill("firing", alerts.firing, () => [
    ...alerts.firing.slice(0, MAX_BANNERS).map(({ title, detail, segment, time }) =>
      element("button", { className: "banner bad", onclick: () => onFilter(segment) },
        element("b", {}, `Firing since ${localTime(time).slice(11, 19)}: ${title}. `), element("span", {}, detail))),
    ...(more > 0 ? [note(`And ${more} more.`)] : []),
  ]);
}
