import "./edits.js";
import "./forms.js";
import { refresh } from "./live.js";

document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = next === system ? "" : next;
  localStorage.setItem("covey-theme", dataset.theme);
});

async function choose(step) {
  const address = new URL(location);
  if (step) address.searchParams.set("step", step);
  else address.searchParams.delete("step");
  history.replaceState(null, "", address);
  await refresh();
  // On a narrow screen the step is below the tree.
  const pane = document.getElementById("step");
  if (pane && getComputedStyle(pane).position !== "sticky") pane.scrollIntoView();
}

document.addEventListener("click", (event) => {
  const chosen = event.target.closest("[data-step]");
  if (chosen && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    choose(chosen.dataset.step);
  }
  for (const menu of document.querySelectorAll(".menu[open]")) {
    menu.open = menu.contains(event.target);
  }
});

document.addEventListener("keydown", (event) => {
  const way = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  const menu = event.target.closest(".menu[open]");
  if (way && event.target.matches(".tree a.row")) {
    event.preventDefault();
    event.target[way]?.focus();
  } else if (event.key === "Escape" && menu) {
    menu.open = false;
    menu.firstElementChild.focus();
  }
});
