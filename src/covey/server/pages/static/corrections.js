// A correction, or data, in an approval's card. What will be sent is always in view.

import { isEdited, readJson } from "./form-body.js";
import { problemOf } from "./forms.js";

// Characters that show as nothing, or make their neighbours read in another order.
const INVISIBLE = /[\x7f-\x9f\u2028\u2029\p{Cf}\p{Default_Ignorable_Code_Point}]/gu;
const spelledOut = (text) =>
  text.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);

// The preview is of the parsed value. The text may differ from that, as when it has a key twice.
function preview(control) {
  const shown = control.closest(".edit").querySelector("[data-preview]");
  problemOf(control.form).textContent = "";
  shown.textContent = "";
  if (!isEdited(control)) return;
  try {
    shown.textContent = JSON.stringify(readJson(control), null, 2).replace(INVISIBLE, spelledOut);
  } catch (error) {
    shown.textContent = `Nothing yet. ${error.message}`;
  }
}

document.addEventListener("input", ({ target }) => {
  if (target.matches(".edit textarea")) preview(target);
});

document.addEventListener("click", (event) => {
  const control = event.target.closest(".edit")?.querySelector("textarea");
  if (!control) return;
  if (event.target.closest("[data-discard]")) {
    control.value = control.defaultValue;
    preview(control);
    control.focus();
  } else if (event.target.closest("summary") && isEdited(control)) {
    event.preventDefault();
    problemOf(control.form).textContent =
      `${control.dataset.name} stays in view until you send it or discard it.`;
  }
});
