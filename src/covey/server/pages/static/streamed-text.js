// The text and thinking of model calls under way. The journal has them only once they end.

const blocks = new Map();

export function handleEvent(event) {
  if (event.type === "TextDelta" || event.type === "TextSoFar") {
    write(event);
  } else if (event.type === "StepRetried") {
    drop((block) => block.step === event.step);
  } else if (/^(Step(Completed|Failed|Cancelled)|RunEnded)$/.test(event.type)) {
    for (const block of blocks.values()) {
      block.ended ||= !event.step || block.step === event.step;
    }
  }
}

// Text stays until the page that replaces it has come. This returns what then removes it.
export function prepareRemoval() {
  const ended = [...blocks.values()].filter((block) => block.ended);
  return () => drop((block) => ended.includes(block));
}

export function drop(isDone = () => true) {
  for (const [key, block] of blocks) {
    if (isDone(block)) {
      block.element.remove();
      blocks.delete(key);
    }
  }
}

function write({ type, step, text, thinking, for_user: isAnswer }) {
  const area = document.getElementById("streamed");
  const isAnswerOnly = area?.hasAttribute("data-answer-only");
  if (!area || (isAnswerOnly && !isAnswer)) return;
  const key = `${thinking} ${step}`;
  if (!blocks.has(key)) {
    const [element, heading, body] = ["div", "h4", "div"].map((tag) => document.createElement(tag));
    heading.textContent = thinking ? `${step}, thinking` : step;
    body.className = thinking ? "exact plainly thinking" : "exact plainly";
    element.append(...(isAnswerOnly ? [body] : [heading, body]));
    area.append(element);
    blocks.set(key, { step, element, body, ended: false });
  }
  const { body } = blocks.get(key);
  const box = area.parentElement;
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  if (type === "TextSoFar") body.textContent = text;
  else body.append(document.createTextNode(text));
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}
