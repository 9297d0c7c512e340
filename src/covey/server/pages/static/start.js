// The Start form. What was typed survives a switch to JSON or to a conversation.

import { bodyOf } from "./form-body.js";
import { problemOf } from "./forms.js";
import { clearProblem, isBlank, showProblem } from "./validation.js";

const DRAFT_KEY = "covey-draft";
const byId = (id) => document.getElementById(id);
const controlOf = (form, name) => form.querySelector(`[data-path='["${name}"]']`);

// A run without a task still pays for a model call, so the user has to ask for such a run.
function refuseEmptyTask(event) {
  const controls = [...event.target.querySelectorAll("[data-task] [data-path]:not([type=hidden])")];
  if (!controls.every(isBlank) || byId("no-task").control.checked) return;
  event.preventDefault();
  event.stopPropagation();
  byId("no-task").hidden = false;
  showProblem(byId("prompt"), "Type a prompt, or give an input or a file.");
}

async function switchToJson({ target: button }) {
  const [fields, label] = [byId("input-fields"), byId("input-json")];
  const problem = problemOf(button.form);
  try {
    const { input = {} } = await bodyOf(fields);
    label.control.value = JSON.stringify(input, null, 2);
  } catch (error) {
    problem.textContent = error.message;
    return;
  }
  problem.textContent = "";
  label.hidden = false;
  label.control.focus();
  fields.remove();
  button.remove();
}

function switchToConversation({ target: link }) {
  const valueOf = (name) => controlOf(link.closest("form"), name).value;
  const address = new URL(link.href);
  for (const name of ["user", "session"].filter(valueOf)) {
    address.searchParams.set(name, valueOf(name));
  }
  link.href = address;
  sessionStorage[DRAFT_KEY] = JSON.stringify({ prompt: valueOf("prompt"), model: valueOf("model") });
}

function restoreDraft(composer) {
  const { prompt, model } = JSON.parse(sessionStorage[DRAFT_KEY]);
  sessionStorage.removeItem(DRAFT_KEY);
  controlOf(composer, "prompt").value ||= prompt;
  controlOf(composer, "model").value = model;
  if (model) composer.querySelector("details").open = true;
}

byId("prompt")?.form.addEventListener("submit", refuseEmptyTask);
byId("prompt")?.form.addEventListener("input", () => clearProblem(byId("prompt")));
byId("switch-to-json")?.addEventListener("click", switchToJson);
byId("switch-to-conversation")?.addEventListener("click", switchToConversation);
if (byId("composer") && sessionStorage[DRAFT_KEY]) restoreDraft(byId("composer"));
