// The first screen: the score, the sentence and the chart over time.
import { draw, isTouch, listen } from "./charts.js";
import { byId, element, fill, say } from "./dom.js";
import { count, duration, formatOf } from "./format.js";
import { isOld } from "./standing.js";
import { UNPINNED, change, isReport } from "./view.js";

function tile(line, figure, title) {
  const format = formatOf(figure);
  const interval = line.low == null ? "" : `(${format(line.low)} to ${format(line.high)})`;
  const rows = `${count(line.n)} rows${line.skipped ? `, ${count(line.skipped)} skipped` : ""}`;
  const made = element("div", { className: "tile" },
    element("span", { className: "note clip", title: line.name }, `${title} of ${line.name}`),
    element("span", {}, element("b", { className: `value ${line.has_fallen ? "bad" : ""}` }, format(line.value)), " ", element("span", { className: "note whole" }, interval)),
    element("span", { className: "note" }, line.reference_value == null ? rows : `against ${format(line.reference_value)} · ${rows}`));
  made.style.borderColor = line.color;
  return made;
}

export function showScore({ about, score, why, verdicts, standing }) {
  const title = about.figures[score.figure];
  const ended = score.age * 1e6 > Math.max(about.step_length, 60e6) ? `, which ended ${duration(score.age)} ago` : "";
  say("score-title", score.is_newest ? (isOld(standing) ? "The last known window" : "The newest window") + ended : "A chosen window");
  byId("to-now").hidden = score.is_newest;
  fill("tiles", [score.lines, title], () => score.lines.map((line) => tile(line, score.figure, title)));
  const explained = score.lines.find((line) => line.is_explained);
  say("sentence", about.step && (score.lines.length > 1 ? `For ${explained.name}: ${why.sentence}` : why.sentence));
  say("ranking", score.ranking);
  say("periods", score.reference ? `Of ${score.period}, against ${score.reference}.` : "Of all rows.");
  say("provisional", score.provisional);
  for (const place of document.querySelectorAll(".of-line")) place.textContent = score.lines.length > 1 ? `For ${explained.name}` : "";
  const models = verdicts?.models ?? [];
  byId("verdicts").hidden = !models.length;
  say("verdict-range", verdicts?.range && `From ${verdicts.range}.`);
  const tones = { better: "good", worse: "bad" };
  fill("verdict-list", models, () => models.map(({ verdict, sentence }) =>
    element("p", {}, element("span", { className: `pill ${tones[verdict] ?? ""}` }, verdict), ` ${sentence}`)));
}

function zoomTo(ends, positions, [from, to]) {
  const isTime = typeof from === "string";
  const comparable = (position) => (isTime ? position.replace(" ", "T") : position);
  const inside = ends.filter((_, point) => positions[point] >= comparable(from) && positions[point] <= comparable(to));
  const before = ends[Math.max(ends.indexOf(inside[0]) - 1, 0)];
  if (inside.length && before !== inside.at(-1)) change({ ...UNPINNED, since: before, until: inside.at(-1), last: null });
}

export function showOverTime({ about, score, over_time: overTime }) {
  draw("chart", overTime?.chart, { canZoom: !isReport });
  say("chart-note", overTime && [
    `Each point is the ${overTime.window}${about.in_rows ? " rows" : ""} up to it${overTime.coarsened ? ", widened for this range" : ""}.`,
    ["r2", "skill"].includes(score.figure) && "The band is its 95% interval.",
    about.joined && "Dotted: labels are still due.",
    "◆ explained, × undefined, ▼ off the scale.",
    !isReport && (isTouch ? "Tap a point to explain it." : "Drag to zoom; click a point to explain it."),
  ].filter(Boolean).join(" "));
  if (!overTime || isReport) return;
  const { window_end: ends, chart } = overTime;
  listen("chart", {
    plotly_click: ({ points }) => change({ ...UNPINNED, at: ends[points[0].pointIndex], span: overTime.coarsened ? overTime.window : null }),
    plotly_relayout: (changed) => {
      const range = [changed["xaxis.range[0]"], changed["xaxis.range[1]"]];
      if (range[0] != null) zoomTo(ends, chart.data[0].x, range);
    },
  });
}
