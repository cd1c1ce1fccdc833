// The loop that asks the server for the view.
import { showControls } from "./controls.js";
import { byId, element, fill, say } from "./dom.js";
import { duration } from "./format.js";
import { showMonitor } from "./monitor.js";
import { showOverview } from "./overview.js";
import { PAGE_ROWS } from "./segments.js";
import { showStatus } from "./standing.js";
import { followTheme } from "./theme.js";
import { link, view } from "./view.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;
let turn = 0;
let timer;
// What is on the screen: its address, and when it came.
let shown = {};
let hasSeveral;

async function api(name, query = "") {
  const token = sessionStorage.getItem("token");
  // A header is bytes, and the server reads them as UTF-8.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const response = await fetch(`api/${name}?${query}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json().catch(() => ({ error: `The server answered with status ${response.status}` }));
  if (!response.ok || body.error) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function showOnly(id) {
  for (const each of ["login", "overview", "monitor"]) byId(each).hidden = each !== id;
  if (id !== "monitor") {
    say("name", null);
    document.title = "r2stream";
  }
}

// Returns the function that draws it.
async function load() {
  const query = view();
  if (!query.has("monitor") && hasSeveral !== false) {
    const { monitors } = await api("monitors");
    hasSeveral = monitors.length > 1;
    if (hasSeveral) return () => [showOnly("overview"), showOverview(monitors)];
  }
  query.set("limit", PAGE_ROWS);
  const page = await api("view", query);
  hasSeveral = page.monitors > 1;
  return () => [showOnly("monitor"), showMonitor(page), page.score && showControls(page)];
}

function showTrouble(...content) {
  fill("trouble", content.map((each) => each.href ?? each), () => (content.length ? [element("p", { className: "banner bad" }, ...content)] : []));
  byId("page").classList.toggle("old", content.length > 0);
}

function showError({ status, message }) {
  if (status === 401) {
    showOnly("login");
    showStatus("locked", "warn");
    showTrouble();
    say("refused", sessionStorage.getItem("token") && "Not accepted. Check the token for stray quotes and spaces.");
    return;
  }
  // Another view's picture must not pass for this one's.
  if (shown.address !== location.search) showOnly(null);
  if (status === 400 || status === 404) {
    hasSeveral = undefined;
    showOnly(null);
    showStatus("not shown", "warn");
    showTrouble(`This view cannot be shown: ${message}. `, link(status === 404 ? { monitor: null } : { zone: null }, {}, "Start again"));
    return;
  }
  const age = shown.address === location.search ? ` What is shown is ${duration((Date.now() - shown.at) / 1000)} old.` : "";
  showStatus("disconnected", "bad");
  showTrouble(`${status ? message : "The server cannot be reached"}.${age} Trying again…`);
}

async function refresh() {
  const own = ++turn;
  clearTimeout(timer);
  if (document.hidden) return;
  // After a sleep or a spell in the background, the old picture shows until the answer comes.
  if (Date.now() - shown.at > PATIENCE_MS) byId("page").classList.add("old");
  try {
    const draw = await load();
    if (own !== turn) return;
    showTrouble();
    draw();
    shown = { address: location.search, at: Date.now() };
  } catch (error) {
    if (own !== turn) return;
    showError(error);
  } finally {
    if (own === turn) timer = setTimeout(refresh, REFRESH_MS);
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  refresh();
};
for (const name of ["popstate", "viewchange"]) addEventListener(name, refresh);
document.addEventListener("visibilitychange", refresh);
followTheme(refresh);
