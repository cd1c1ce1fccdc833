// Building elements and formatting values. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

const drawn = new Map();

// Redraws only when the data changed, so that open menus, focus and selected text survive a refresh.
export function fill(id, data, draw) {
  const key = JSON.stringify(data);
  if (drawn.get(id) !== key) byId(id).replaceChildren(...draw());
  drawn.set(id, key);
}

export function fillSelect(id, options, value) {
  if (!options.some(([own]) => own === value)) options = [...options, [value, value]];
  fill(id, options, () => options.map(([own, label]) => element("option", { value: own }, label)));
  byId(id).value = value;
}

// Each column is [title, class name, function from a row to its content].
export function table(columns, rows) {
  const line = (tag, content) => element("tr", {}, ...columns.map((column) => element(tag, { className: column[1] }, content(column))));
  return [line("th", (column) => column[0]), ...rows.map((row) => line("td", (column) => column[2](row)))];
}

const orDash = (format) => (value) => (value == null ? "–" : format(value));
export const score = orDash((value) => (value > -100 ? value.toFixed(3) : value.toPrecision(3)).replace("-", "−"));
export const amount = orDash((value) => (Math.abs(value) < 1e9 ? value.toLocaleString("en", { maximumSignificantDigits: 4 }) : value.toPrecision(3)));
export const count = orDash((value) => Math.round(value).toLocaleString("en"));
export const percent = orDash((value) => `${(100 * value).toFixed(value > 0 && value < 0.01 ? 1 : 0)}%`);
export const duration = orDash((seconds) => {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${+(seconds / size).toFixed(1)} ${unit}`;
});

// Times are shown in the browser's zone. Row numbers stay as they are.
export function localTime(edge) {
  if (typeof edge !== "string") return edge;
  const time = new Date(edge);
  return new Date(time - time.getTimezoneOffset() * 60000).toISOString().slice(0, -1).replace("T", " ").replace(".000", "");
}

export function periodText({ start, end }) {
  if (typeof start !== "string") return start == null ? "all rows" : `rows ${count(start)} to ${count(end)}`;
  const [from, to] = [localTime(start), localTime(end)];
  return `${from} to ${from.slice(0, 10) === to.slice(0, 10) ? to.slice(11) : to}`;
}

export const selectionName = (selection) =>
  Object.entries(selection).map(([field, value]) => `${field}=${value ?? "(none)"}`).join(", ") || "all rows";

export const segmentName = (selection) => Object.values(selection).map((value) => value ?? "(none)").join(" · ") || "all rows";
