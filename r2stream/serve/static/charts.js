// The charts.
import { amount, byId, count, localTime, percent, score, segmentName, selectionName } from "./dom.js";

export const COLORS = ["#3b74f0", "#e8790c", "#12a07b", "#c44fc0", "#8a6fe8", "#b08b12", "#0e9fc2", "#e0506e"];
const CONFIG = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
const REASONS = { no_rows: "no rows", too_few_rows: "fewer than two usable rows", constant_target: "the target is constant" };
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
// Plotly reads a few HTML tags in text, links among them.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function layout({ xaxis, yaxis, ...more }) {
  const axis = { gridcolor: css("rule"), zerolinecolor: css("muted"), automargin: true, fixedrange: true };
  return {
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", showlegend: false,
    font: { color: css("muted"), family: "system-ui, sans-serif", size: 12 },
    hoverlabel: { bgcolor: css("card"), bordercolor: css("rule"), font: { color: css("text") } },
    margin: { l: 8, r: 8, t: 8, b: 8 }, xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis }, ...more,
  };
}

// The axis stops at −1 unless most scores are lower, so that one wild window cannot flatten the rest.
export function scoreRange(values) {
  const sorted = values.filter((value) => value != null).sort((a, b) => a - b);
  if (!sorted.length) return [0, 1];
  const floor = Math.min(-1, 3 * sorted[sorted.length >> 1]);
  const low = sorted.find((value) => value >= floor), high = sorted.at(-1);
  const pad = Math.max(0.12 * (high - low), 0.02);
  return [low - pad * (sorted[0] < floor ? 2 : 1), Math.min(high + pad, 1 + pad / 4)];
}

function band(x, line, floor, color) {
  const shape = { x: [], y: [] };
  let run = [];
  for (let index = 0; index <= x.length; index++) {
    if (line.r2_low[index] != null) run.push(index);
    else if (run.length) {
      const back = run.toReversed();
      shape.x.push(...run.map((i) => x[i]), ...back.map((i) => x[i]), null);
      shape.y.push(...run.map((i) => Math.max(line.r2_high[i], floor)), ...back.map((i) => Math.max(line.r2_low[i], floor)), null);
      run = [];
    }
  }
  return { ...shape, mode: "none", fill: "toself", fillcolor: `${color}2b`, hoverinfo: "skip" };
}

function hoverText(series, line, index) {
  const facts = [line.r2[index] == null
    ? `undefined: ${REASONS[line.status[index]]}`
    : `<b>R² ${score(line.r2[index])}</b> (${score(line.r2_low[index])} to ${score(line.r2_high[index])})`];
  facts.push(`${count(line.n[index])} rows, RMSE ${amount(line.rmse[index])}`);
  if (line.skipped[index]) facts.push(`${count(line.skipped[index])} skipped`);
  if (series.provisional[index]) facts.push(`provisional, ${percent(line.coverage[index])} labelled`);
  return `${plain(selectionName(line.select))}<br>${facts.join("<br>")}`;
}

export function drawScores(series, explanation, onZoom, onPick) {
  const x = series.window_end.map(localTime);
  const [floor, top] = scoreRange(series.lines.flatMap((line) => line.r2));
  const edge = floor + 0.025 * (top - floor);
  const traces = series.lines.flatMap((line, number) => {
    const color = COLORS[number], y = line.r2.map((value) => (value == null ? null : Math.max(value, edge)));
    const where = (keep) => y.map((value, index) => (keep(index) ? value : null));
    const isAlone = (index) => y[index - 1] == null && y[index + 1] == null;
    const symbol = (index) => (line.r2[index] == null ? "x-thin-open" : line.r2[index] < edge ? "triangle-down" : "circle");
    return [
      band(x, line, floor, color),
      { x, y: where((index) => !series.provisional[index]), mode: "lines", line: { color, width: 2 }, hoverinfo: "skip" },
      { x, y: where((index) => series.provisional[index] || series.provisional[index + 1]), mode: "lines", line: { color, width: 2, dash: "dot" }, hoverinfo: "skip" },
      { // Carries the tooltips, and marks undefined, off-scale and lone windows.
        x, y: y.map((value) => value ?? edge), mode: "markers", hoverinfo: "text",
        text: x.map((_, index) => hoverText(series, line, index)),
        marker: {
          color: y.map((value) => (value == null ? css("muted") : color)), symbol: x.map((_, index) => symbol(index)), line: { width: 0.8, color },
          size: x.map((_, index) => ({ "x-thin-open": 4, "triangle-down": 11 })[symbol(index)] ?? (isAlone(index) ? 6 : 0.1)),
        },
      },
    ];
  });
  const shade = (period, text, fillcolor) => ({
    type: "rect", layer: "below", yref: "paper", y0: 0, y1: 1, x0: localTime(period.start), x1: localTime(period.end), fillcolor, line: { width: 0 },
    label: { text, textposition: "bottom right", font: { size: 11, color: css("muted") } },
  });
  const shapes = explanation ? [shade(explanation.reference, "reference", "#8888881a"), shade(explanation.period, "explained", "#e8790c26")] : [];
  const chart = byId("chart"), isTime = typeof x[0] === "string";
  Plotly.react(chart, traces, layout({
    shapes, hovermode: "x unified",
    xaxis: { fixedrange: false, type: isTime ? "date" : "linear", range: x.length > 1 ? [x[0], x.at(-1)] : undefined, showgrid: false, spikethickness: 1 },
    yaxis: { range: [floor, top] },
  }), CONFIG);
  chart.removeAllListeners("plotly_relayout");
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_relayout", (change) => {
    const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    const asEdge = (end) => (isTime ? new Date(end.includes(":") ? end.replace(" ", "T") : `${end.slice(0, 10)}T00:00`).toISOString() : Math.max(Math.round(end), 0));
    if (ends[0] != null) onZoom(...ends.map(asEdge));
  });
  chart.on("plotly_click", ({ points }) => onPick(series.window_end[points[0].pointIndex]));
}

export function drawCauses({ error_growth, target_narrowing, segments }) {
  const changes = [error_growth, target_narrowing], reach = 1.45 * Math.max(0.1, ...changes.map(Math.abs));
  Plotly.react("factors", [{
    type: "bar", orientation: "h", x: changes, y: ["from the error ", "from the target's spread "], hoverinfo: "skip",
    text: changes.map((change) => `×${Math.exp(change).toPrecision(3)}`), textposition: "outside", cliponaxis: false,
    marker: { color: changes.map((change) => css(change > 0 ? "bad" : "good")) },
  }], layout({ height: 64, xaxis: { range: [Math.min(...changes) < 0 ? -reach : 0, reach], showticklabels: false, showgrid: false }, yaxis: { autorange: "reversed", showgrid: false } }), CONFIG);
  const rows = segments.map((_, index) => index), room = innerWidth < 560 ? 20 : 36;
  const values = segments.map(({ select }) => segmentName(select));
  const names = values.map((name) => `${plain(name.length > room ? `${name.slice(0, room - 1)}…` : name)} `);
  Plotly.react("causes", ["bias", "scale", "noise", "mix"].map((part) => ({
    type: "bar", orientation: "h", name: part, y: rows, x: segments.map((segment) => segment[part]),
    marker: { color: css(part) }, hovertemplate: `${part}: %{x:.3g}<extra></extra>`,
  })), layout({
    height: 40 + 21 * segments.length, barmode: "relative",
    yaxis: { autorange: "reversed", tickvals: rows, ticktext: names, showgrid: false, zeroline: false },
  }), CONFIG);
}

export function sparkline(values, [low, high]) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, path] = [make("svg"), make("path")];
  const point = (value, index) => `${(84 * index) / Math.max(values.length - 1, 1)},${23 - (22 * (Math.max(value, low) - low)) / (high - low)}`;
  path.setAttribute("d", values.map((value, index) => (value == null ? "" : `${values[index - 1] == null ? "M" : "L"}${point(value, index)}h0`)).join(""));
  for (const [name, value] of Object.entries({ viewBox: "0 0 84 24", class: "spark", "aria-hidden": true })) svg.setAttribute(name, value);
  svg.append(path);
  return svg;
}
