// A report: the page, with its data inside it.
import { byId } from "./dom.js";
import { showMonitor } from "./monitor.js";

document.documentElement.dataset.theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
byId("monitor").hidden = false;
showMonitor(JSON.parse(byId("data").textContent));
