import "./corrections.js";
import "./forms.js";
import "./start.js";
import "./validation.js";
import { refresh } from "./live.js";
import { scrollToEnd } from "./scrolling.js";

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
  revealStepBelowTree();
}

// On a narrow screen the step is below the tree. On a wide screen it stays beside the tree.
function revealStepBelowTree() {
  const pane = document.getElementById("step");
  if (pane && getComputedStyle(pane).position !== "sticky") pane.scrollIntoView();
}

// A link that ends in #chosen leads to its step, which may be far down the page.
function revealLinkedStep() {
  if (location.hash !== "#chosen") return;
  const row = document.querySelector(".row[aria-current]");
  row?.scrollIntoView({ block: "center" });
  row?.focus();
  revealStepBelowTree();
}

function revealOpenedForm({ target }) {
  if (target.matches("[data-reveal][open]")) target.scrollIntoView({ block: "nearest" });
}

// After Back, a browser may restore what was typed last, which is not what the list shows.
function resetFilters({ persisted }) {
  if (persisted) for (const form of document.querySelectorAll("form[role=search]")) form.reset();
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

document.addEventListener("toggle", revealOpenedForm, true);
addEventListener("pageshow", resetFilters);
addEventListener("hashchange", revealLinkedStep);
revealLinkedStep();
if (!location.hash) scrollToEnd();
