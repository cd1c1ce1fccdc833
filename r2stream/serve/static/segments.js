// The list of segments, and those that have gone silent.
import { sparkRange, sparkline } from "./charts.js";
import { byId, details, element, fill, note, say, table } from "./dom.js";
import { count, formatOf, percent, segmentName } from "./format.js";
import { change, isReport, narrowTo, view } from "./view.js";

export const PAGE_ROWS = 15;
const MAX_LINES = 8;

export function toggleCompared(text) {
  const compared = view().getAll("compare");
  change({ compare: compared.includes(text) ? compared.filter((other) => other !== text) : [...compared, text].slice(-MAX_LINES), offset: view().get("offset") });
}

function nameOf({ name, select }, ...marks) {
  const properties = { className: "clip", title: name, onclick: () => isReport || narrowTo(select) };
  return element(isReport ? "span" : "button", properties, ...marks, segmentName(select));
}

function sorter(title, key, sort) {
  if (isReport) return title;
  const arrow = { [key]: " ▾", [`-${key}`]: " ▴" }[sort] ?? "";
  return element("button", { onclick: () => change({ sort: sort === key ? `-${key}` : key }) }, title + arrow);
}

function share(value) {
  const bar = element("i");
  bar.style.width = `${100 * value}%`;
  return element("span", {}, percent(value), element("span", { className: "share wide" }, bar));
}

function whyUndefined({ n, skipped, coverage, status }) {
  if (skipped > n) return "invalid";
  return coverage === 0 ? "no labels" : status.replaceAll("_", " ");
}

function showTable({ about, score, segments, why }) {
  const { figure } = score;
  const rows = segments.segments;
  const format = formatOf(figure);
  const compared = view().getAll("compare");
  const sort = view().get("sort") ?? "harm";
  const shared = figure === "r2" && sparkRange(rows.flatMap((row) => row.sparkline), figure);
  const box = ({ name, select }) => {
    const text = JSON.stringify(select);
    return element("label", {}, element("input", { type: "checkbox", ariaLabel: `Compare ${name}`, checked: compared.includes(text), onchange: () => toggleCompared(text) }));
  };
  const value = (row) => (row[figure] == null && row.status !== "ok" ? element("span", { className: "warn" }, whyUndefined(row)) : format(row[figure]));
  const counted = (row) => element("span", {}, count(row.n), row.skipped > 0 && element("span", { className: "bad" }, ` (${count(row.skipped)} skipped)`));
  const alerted = (row) => row.alerts > 0 && element("span", { className: "bad", title: "An alert is firing" }, "● ");
  fill("segment-table", [rows, compared, sort, figure, why.cause], () => table([
    !isReport && ["", "tick", box],
    [sorter("Segment", "name", sort), "name", (row) => nameOf(row, alerted(row))],
    [sorter(about.figures[figure], figure, sort), "", value],
    about.step && [sorter("Before", "change", sort), "wide", (row) => format(row.reference_value)],
    about.step && ["Trend", "wide", (row) => sparkline(row.sparkline, shared || sparkRange(row.sparkline, figure))],
    [sorter("Harm", "harm", sort), why.cause ? "" : "calm", (row) => share(row.harm_share)],
    figure !== "n" && [sorter("Rows", "n", sort), "wide", counted],
  ], rows));
}

function showSilent({ silent, silent_count: total }) {
  const line = (row) => element("div", { className: "silent" }, nameOf(row), element("span", { className: row.is_missed ? "warn" : "note" },
    [row.last_row && `none since ${row.last_row}`, row.is_missed && row.expected_rows >= 1 && `${count(row.expected_rows)} expected`].filter(Boolean).join("; ")));
  fill("silent", [silent, total], () => {
    if (!total) return [];
    const more = total > silent.length && note(`And ${count(total - silent.length)} more. Search finds any of them.`);
    const list = details("silent", `${count(total)} silent: no rows in this window`, ...silent.map(line), more);
    list.open = silent[0].is_missed || view().has("search");
    return [list];
  });
}

export function showSegments(page) {
  const { offset, count: total, segments: rows } = page.segments;
  byId("segments").hidden = !page.about.by.length;
  showTable(page);
  showSilent(page.segments);
  say("segment-count", total ? `${count(offset + 1)} to ${count(offset + rows.length)} of ${count(total)}` : "None has rows here");
  const turns = { earlier: [offset - PAGE_ROWS, offset > 0], later: [offset + PAGE_ROWS, offset + rows.length < total] };
  for (const [id, [next, isThere]] of Object.entries(turns)) {
    Object.assign(byId(id), { hidden: total <= rows.length, disabled: !isThere, onclick: () => change({ offset: Math.max(next, 0) || null }) });
  }
}
