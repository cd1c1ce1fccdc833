// Drawing the server's charts in the page's theme.
import { byId, hasChanged } from "./dom.js";

const CONFIG = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
// There a swipe must scroll the page, so it cannot zoom.
export const isTouch = matchMedia("(any-pointer: coarse)").matches;

function template() {
  const axis = { gridcolor: css("rule"), zerolinecolor: css("muted") };
  return {
    layout: {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: css("muted"), family: "system-ui, sans-serif", size: 12 },
      hoverlabel: { bgcolor: css("card"), bordercolor: css("rule"), font: { color: css("text") } },
      xaxis: axis,
      yaxis: axis,
    },
  };
}

export function draw(id, chart, { canZoom = false } = {}) {
  const place = byId(id);
  place.hidden = !chart;
  if (!chart || !hasChanged(id, [chart, css("card"), place.clientWidth])) return;
  const { data, layout } = structuredClone(chart);
  Plotly.react(place, data, { ...layout, template: template(), dragmode: canZoom && !isTouch && "zoom" }, CONFIG);
}

export function listen(id, handlers) {
  for (const [name, handler] of Object.entries(handlers)) {
    byId(id).removeAllListeners?.(name);
    byId(id).on?.(name, handler);
  }
}

// Scores below −1 lie flat, so that one wild window cannot flatten the rest.
export function sparkRange(values, figure) {
  const known = values.filter((value) => value != null).map((value) => (figure === "r2" || figure === "skill" ? Math.max(value, -1) : value));
  const low = Math.min(...known);
  const high = Math.max(...known);
  const least = figure === "r2" ? 0.2 : Math.abs(high) / 10 || 1;
  return [Math.min(low, high - least), high];
}

export function sparkline(values, [low, high]) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const point = (value, index) => `${1 + (82 * index) / Math.max(values.length - 1, 1)},${23 - (22 * (Math.max(value, low) - low)) / (high - low)}`;
  const step = (value, index) => (value == null ? "" : `${values[index - 1] == null ? "M" : "L"}${point(value, index)}h0`);
  const path = make("path");
  path.setAttribute("d", values.map(step).join(""));
  const svg = make("svg");
  const attributes = { viewBox: "0 0 84 24", preserveAspectRatio: "none", class: "spark", "aria-hidden": true };
  for (const [name, value] of Object.entries(attributes)) svg.setAttribute(name, value);
  svg.append(path);
  return svg;
}
