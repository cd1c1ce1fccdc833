// What lies behind the sentence: the slice, the causes, and the rows themselves.
import { draw } from "./charts.js";
import { byId, element, facts, fill, note, say, table } from "./dom.js";
import { amount, count, percent, segmentName } from "./format.js";

const ROUGH_ROWS = 60;
const times = (logarithm) => `×${Math.exp(logarithm).toPrecision(3)}`;
const clipped = (text, title = text) => element("span", { className: "clip", title }, text);
const featureText = ({ features }) =>
  Object.entries(features).filter(([, value]) => value != null).map(([name, value]) => `${name}=${value}`).join(", ");

function sliceOf({ slice_name: name, slice_figures: figures, began, ended }) {
  return [
    element("p", { className: "slice" }, name),
    element("dl", { className: "facts" }, ...facts([
      ["Of the change", percent(figures.change_share)],
      ["Of the rows", `${percent(figures.row_share)}, from ${percent(figures.reference_row_share)}`],
      ["RMSE", `${amount(figures.rmse)}, from ${amount(figures.reference_rmse)}`],
      ["Bias", amount(figures.bias)],
      ["Cause", figures.cause],
    ])),
    note([figures.estimated && "Estimated from a sample.", (began || ended) && "Of the period's rows while the change lasted."].filter(Boolean).join(" ")),
  ];
}

function noSlice(why) {
  if (!why.has_features) return "No features are kept. With --explain-by, a fall is traced to them.";
  return why.cause ? "No slice of the features holds the change." : "There is no change to trace.";
}

export function showWhy({ why }) {
  byId("why").hidden = !why.chart;
  const { slice_name, slice_figures, moved_features: moves, cause, has_features } = why;
  fill("slices", [slice_name, slice_figures, moves, cause, has_features], () => [
    ...(slice_name ? sliceOf(why) : [note(noSlice(why))]),
    ...moves.map(({ sentence }) => element("p", {}, `Moved: ${sentence}.`)),
  ]);
  draw("causes", why.chart);
  say("factors", why.chart && `1 − R² went ${times(why.error_growth)} through the error, and ${times(why.target_narrowing)} through the target's spread.`);
}

export function showRows({ rows, why, about }) {
  draw("predicted", rows.predicted);
  draw("errors", rows.errors);
  const { explained, reference } = rows.sampled;
  say("sampled", explained
    ? `From a sample: ${count(explained)} rows of this window, and ${count(reference)} of the reference. Rows past an axis are at its edge.${explained < ROUGH_ROWS ? " So few give only a rough shape; a longer window has more." : ""}`
    : "No row of this window is in the sample. Try a longer window.");
  const worst = why.worst_rows;
  byId("largest").hidden = !worst.length;
  fill("worst", worst, () => table([
    ["Row", "name", (row) => clipped(row.place.replace(/^\S*\//, ""), `${row.place}, ${row.time}`)],
    about.by.length > 0 && ["Segment", "name", (row) => clipped(segmentName(row.select))],
    ["Actual", "", (row) => amount(row.y_true)],
    ["Predicted", "", (row) => amount(row.y_pred)],
    worst.some(featureText) && ["Features", "name wide", (row) => clipped(featureText(row))],
  ], worst));
}
