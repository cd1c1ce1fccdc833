// One monitor's page, live or in a report.
import { byId, say } from "./dom.js";
import { showAlertLog, showHealth } from "./health.js";
import { showOverTime, showScore } from "./score.js";
import { showSegments } from "./segments.js";
import { showFiring, showStanding } from "./standing.js";
import { showRows, showWhy } from "./why.js";

export function showMonitor(page) {
  const name = page.name ?? page.about?.name;
  say("name", name);
  document.title = name ? `${name} · r2stream` : "r2stream";
  showStanding(page.standing);
  showFiring(page.alerts?.firing ?? []);
  byId("empty").hidden = page.standing.problems.waiting == null;
  byId("scored").hidden = !page.score;
  byId("log").hidden = !page.alerts;
  showHealth(page);
  if (page.alerts) showAlertLog(page);
  if (page.score) for (const show of [showScore, showOverTime, showSegments, showWhy, showRows]) show(page);
}
