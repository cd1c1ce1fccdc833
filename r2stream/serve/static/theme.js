// Light or dark: the reader's choice, or else the system's.
import { byId } from "./dom.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

export function followTheme(redraw) {
  const apply = () => {
    document.documentElement.dataset.theme = localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light");
    redraw();
  };
  byId("theme").onclick = () => {
    localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
    apply();
  };
  prefersDark.onchange = apply;
  apply();
}
