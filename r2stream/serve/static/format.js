// Values as text.

const orDash = (format) => (value) => (value == null ? "–" : format(value).replace("-", "−"));

export const score = orDash((value) => (value > -100 ? value.toFixed(3) : value.toPrecision(3)));
export const count = orDash((value) => Math.round(value).toLocaleString("en"));
export const percent = orDash((value) => `${(100 * value).toFixed(Math.abs(value) < 0.1 && value ? 1 : 0)}%`);
export const amount = orDash((value) => {
  const size = Math.abs(value);
  if (size >= 1e9 || (size < 1e-4 && size > 0)) return value.toPrecision(4);
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
});
export const duration = orDash((seconds) => {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${count(Math.floor(seconds / size))} ${unit}`;
});

export const formatOf = (figure) => ({ r2: score, skill: score, wape: percent, n: count })[figure] ?? amount;

export const segmentName = (selection) => Object.values(selection).map((value) => value ?? "(none)").join(" · ") || "all rows";
