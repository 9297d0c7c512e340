// Says what is wrong with a field beside the field. A browser's own message would be lost in a
// folded section, and lets a text of spaces pass.

export const isBlank = (control) => !control.value.trim();

// The control is followed by a `.field-problem`.
export function showProblem(control, message) {
  control.nextElementSibling.textContent = message;
  control.setAttribute("aria-invalid", "true");
  control.closest("details")?.setAttribute("open", "");
  control.form.querySelector("[aria-invalid]").focus();
}

export function clearProblem(control) {
  control.nextElementSibling.textContent = "";
  control.removeAttribute("aria-invalid");
}

document.addEventListener(
  "invalid",
  (event) => {
    const control = event.target;
    if (!control.nextElementSibling?.matches(".field-problem")) return;
    event.preventDefault();
    showProblem(control, control.validationMessage);
  },
  true,
);

document.addEventListener("input", ({ target }) => {
  if (target.hasAttribute("aria-invalid")) clearProblem(target);
  if (target.matches("textarea[required]")) {
    target.setCustomValidity(isBlank(target) ? "Type some text. Spaces are not enough." : "");
  }
});
