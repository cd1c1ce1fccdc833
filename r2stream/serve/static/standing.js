// The top of the page: whether anything is wrong, and how old the data is.
import { byId, details, element, fill, say } from "./dom.js";
import { duration } from "./format.js";
import { isReport, link } from "./view.js";

const MAX_BANNERS = 3;
export const STATES = {
  failed: ["failed", "bad"],
  stopped: ["stopped", "bad"],
  firing: ["alert", "bad"],
  stale: ["stale", "warn"],
  fell: ["fell", "warn"],
  poor: ["poor", "warn"],
  unscored: ["no score", "warn"],
  warning: ["warning", "warn"],
  waiting: ["waiting", ""],
  ok: ["ok", "good"],
};
const HAVE_PANELS = ["firing", "waiting"];

export const isOld = ({ problems }) => ["failed", "stopped", "stale"].some((state) => state in problems);

export function showStatus(text, tone, age = "") {
  Object.assign(byId("status"), { textContent: text, className: `pill ${tone}` });
  say("age", age);
}

export function showStanding({ state, problems, age, is_running: isRunning, as_of: asOf }) {
  const [label, tone] = STATES[state];
  const newest = age == null ? "" : `newest row ${duration(age)} old`;
  showStatus(state === "ok" && isRunning && !isReport ? "live" : label, tone, isReport ? `as of ${asOf}; ${newest}` : newest);
  const shown = Object.entries(problems).filter(([name]) => !HAVE_PANELS.includes(name) && !(name === "fell" && "firing" in problems));
  const prefix = { failed: "This monitor has failed: " };
  fill("problems", shown, () => shown.map(([name, text]) => element("p", { className: `banner ${STATES[name][1]}` }, prefix[name], text)));
}

function banner({ title, time, detail, view, figure, now, at_firing: atFiring }) {
  const values = figure ? `${figure} is now ${now}, and was ${atFiring} at firing.` : detail;
  return link(view, { className: "banner bad alert" }, element("b", { className: "clip", title }, title), element("span", {}, `Since ${time}. ${values}`));
}

export function showFiring(firing) {
  const rest = firing.slice(isReport ? firing.length : MAX_BANNERS);
  fill("firing", firing, () => [
    ...firing.slice(0, firing.length - rest.length).map(banner),
    rest.length > 0 && details("more", `${rest.length} more`, ...rest.map(banner)),
  ]);
}
