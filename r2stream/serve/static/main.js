// The view, which lives in the URL, and the loop that fetches it from the JSON API.
import { COLORS, drawScores } from "./charts.js";
import { byId, duration, element, fill, fillSelect, localTime, selectionName } from "./dom.js";
import { showExplanation, showHealth, showSegments } from "./panels.js";

const REFRESH_MS = 2000;
const RUNNING_S = 30;
const SECONDS = { "10s": 10, "30s": 30, "1m": 60, "5m": 300, "15m": 900, "1h": 3600, "6h": 21600, "1d": 86400, "7d": 604800, "30d": 2592000, "90d": 7776000 };
const view = () => new URLSearchParams(location.search);
let turn = 0, timer, isDragging = false;

function change(changes) {
  const next = view();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat()) if (value != null && value !== "") next.append(name, value);
  }
  history.pushState(null, "", `?${next}`);
  refresh();
}

async function api(name, query = "") {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${name}?${query}`, { headers: token ? { Authorization: `Bearer ${token}` } : {}, signal: AbortSignal.timeout(20000) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

const filterTo = (selection) => change({ filter: Object.keys(selection).length ? JSON.stringify(selection) : null, compare: null });

function toggleCompared(selection) {
  const compared = view().getAll("compare"), text = JSON.stringify(selection);
  change({ compare: compared.includes(text) ? compared.filter((other) => other !== text) : [...compared, text].slice(-COLORS.length) });
}

// The table keeps to the filter, so that rows stay there to tick. The chart shows what is ticked within it.
function queries() {
  const shared = view(), filter = JSON.parse(shared.get("filter") ?? "{}"), by = shared.get("by");
  const lines = shared.getAll("compare").map((text) => ({ ...filter, ...JSON.parse(text) }));
  for (const name of ["filter", "compare", "by"]) shared.delete(name);
  const selecting = (selections, ...more) => new URLSearchParams([...shared, ...selections.map((each) => ["select", JSON.stringify(each)]), ...more]);
  return { lines: selecting(lines.length ? lines : [filter]), table: selecting([filter], ...(by ? [["by", by]] : [])) };
}

function showControls(about) {
  const now = view(), step = about.step_length;
  const lengths = about.in_rows
    ? [1, 2, 5, 10, 50, 100, 1000].map((steps) => [String(steps * step), steps])
    : about.step?.endsWith("mo") ? [1, 3, 6, 12, 24].map((steps) => [`${steps * parseInt(about.step)}mo`, steps])
    : Object.entries(SECONDS).map(([name, seconds]) => [name, (seconds * 1e6) / step]);
  const named = (keep, label) => lengths.filter(([, steps]) => keep(steps)).map(([name]) => [name, label(about.in_rows ? `${name} rows` : name)]);
  byId("controls").hidden = !about.step;
  fillSelect("range", [["", "recent"], ...named((steps) => steps >= 5, (name) => `last ${name}`), ["all", "everything"]], now.has("since") ? "zoomed" : now.get("last") ?? "");
  fillSelect("window", named((steps) => Number.isInteger(steps) && steps <= 1e5, String), now.get("window") ?? about.window ?? "");
  const earlier = about.in_rows ? [] : [["1d", "a day earlier"], ["7d", "a week earlier"]];
  fillSelect("reference", [["start", "the start of the range"], ["previous", "the window before"], ...earlier], now.get("reference") ?? "start");
  byId("group-label").hidden = about.by.length < 2;
  fillSelect("group", [["", about.by.join(" and ")], ...about.by.map((field) => [field, field])], now.get("by") ?? "");
  const chips = [
    ...(now.has("filter") ? [[`only ${selectionName(JSON.parse(now.get("filter")))}`, null, () => filterTo({})]] : []),
    ...now.getAll("compare").map((text, number) => [selectionName(JSON.parse(text)), COLORS[number], () => toggleCompared(JSON.parse(text))]),
    ...(now.has("since") ? [["zoomed", null, () => change({ since: null, until: null })]] : []),
    ...(now.has("at") ? [[`explaining ${about.in_rows ? now.get("at") : localTime(now.get("at"))}`, null, () => change({ at: null })]] : []),
  ];
  fill("chips", chips, () => chips.map(([text, color, onclick]) => {
    const chip = element("button", { onclick, title: "Remove" }, `${text} ✕`);
    chip.style.borderLeftColor = color ?? "";
    return chip;
  }));
}

function showStatus(text, className, problem) {
  Object.assign(byId("status"), { textContent: text, className: `pill ${className}` });
  Object.assign(byId("problem"), { textContent: problem ?? "", hidden: !problem });
  document.querySelector("main").classList.toggle("stale", Boolean(problem));
}

async function load(isCurrent) {
  const [about, health] = await Promise.all([api("about"), api("health")]);
  const { lines, table } = queries();
  // A view that cannot be answered spoils only its own panel.
  const attempt = (name, query) => api(name, query).then((found) => ({ found }), (error) => (error.status === 400 ? { problem: error.message } : Promise.reject(error)));
  const [series, why, segments] = about.has_rows ? await Promise.all([attempt("series", lines), attempt("explain", lines), attempt("segments", table)]) : [];
  if (!isCurrent()) return;
  const age = health.seconds_since_commit, isRunning = age != null && age < RUNNING_S;
  showStatus(isRunning ? "live" : age == null ? "stored" : `last written ${duration(age)} ago`, isRunning ? "good" : "warn");
  byId("login").hidden = true;
  byId("health").hidden = false;
  byId("empty").hidden = about.has_rows;
  for (const panel of document.querySelectorAll(".data")) panel.hidden = !about.has_rows;
  showControls(about);
  showHealth(health, isRunning, filterTo);
  if (!about.has_rows) return;
  showExplanation(why.found, why.problem);
  showSegments(segments.found, view().getAll("compare"), filterTo, toggleCompared);
  byId("chart").hidden = !series.found;
  byId("chart-note").textContent = series.problem ?? [
    `Each point is the ${series.found.window}${about.in_rows ? " rows" : ""} up to it${series.found.coarsened ? " (widened for this range)" : ""}, with its 95% interval.`,
    about.joined ? "Dotted: labels are still due." : "",
    "× undefined, ▼ off the scale. Drag to zoom; click a point to explain it.",
  ].join(" ");
  if (series.found && !isDragging) drawScores(series.found, why.found, (since, until) => change({ since, until, last: null, at: null }), (at) => change({ at }));
}

async function refresh() {
  const own = ++turn;
  clearTimeout(timer);
  try {
    if (!document.hidden) await load(() => own === turn);
  } catch (error) {
    if (own !== turn) return;
    byId("login").hidden = error.status !== 401;
    if (error.status === 401) showStatus("locked", "warn", sessionStorage.getItem("token") && "That token was not accepted.");
    else if (error instanceof SyntaxError && location.search) showStatus("error", "bad", "This link's view cannot be read. Open the page without its ?… part.");
    else showStatus("disconnected", "bad", `${error.status ? error.message : "The monitor cannot be reached"}. What is shown may be out of date. Trying again…`);
  }
  if (own === turn) timer = setTimeout(refresh, REFRESH_MS);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light");
  refresh();
}

byId("range").onchange = ({ target }) => change({ last: target.value, since: null, until: null, at: null });
byId("window").onchange = ({ target }) => change({ window: target.value });
byId("reference").onchange = ({ target }) => change({ reference: target.value });
byId("group").onchange = ({ target }) => change({ by: target.value, compare: null });
byId("theme").onclick = () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
};
byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  refresh();
};
byId("chart").addEventListener("pointerdown", () => (isDragging = true));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (isDragging = false), true);
addEventListener("popstate", refresh);
document.addEventListener("visibilitychange", refresh);
prefersDark.onchange = applyTheme;
applyTheme();
