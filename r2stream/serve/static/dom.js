// Building elements. Text only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

export const note = (text) => element("p", { className: "note" }, text);

// Shows the element if there is something to say.
export function say(id, text) {
  const place = byId(id);
  if (place.textContent !== (text ?? "")) place.textContent = text ?? "";
  place.hidden = !text;
}

const drawn = new Map();
let isPressed = false;
addEventListener("pointerdown", () => (isPressed = true), true);
for (const name of ["pointerup", "pointercancel", "blur", "change"]) addEventListener(name, () => (isPressed = false), true);

// Whether to draw again. Menus, focus and selected text survive a refresh, and so does a click or drag that has begun.
export function hasChanged(id, data) {
  const key = JSON.stringify(data);
  if (drawn.get(id) === key || (isPressed && drawn.has(id))) return false;
  drawn.set(id, key);
  return true;
}

export function fill(id, data, draw) {
  if (!hasChanged(id, data)) return;
  const place = byId(id);
  const opened = new Set([...place.querySelectorAll("details[open]")].map((each) => each.dataset.key));
  place.replaceChildren(...draw().filter(Boolean));
  for (const each of place.querySelectorAll("details")) each.open ||= opened.has(each.dataset.key);
}

// It stays open when `fill` draws it again.
export function details(key, summary, ...children) {
  const made = element("details", {}, element("summary", {}, ...[summary].flat()), ...children);
  made.dataset.key = key;
  return made;
}

export function fillSelect(id, options, value) {
  const all = options.some(([own]) => own === value) ? options : [...options, [value, value]];
  fill(id, all, () => all.map(([own, label]) => element("option", { value: own }, label)));
  if (byId(id).value !== value) byId(id).value = value;
}

// Each column is [title, class name, function from a row to its content].
export function table(columns, rows) {
  const shown = columns.filter(Boolean);
  const line = (tag, content) => element("tr", {}, ...shown.map((column) => element(tag, { className: column[1] }, content(column))));
  return [line("th", ([title]) => title), ...rows.map((row) => line("td", ([, , content]) => content(row)))];
}

export const facts = (pairs) => pairs.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
