// Keeps the end of a conversation in view as the conversation grows.

const NEAR_END_PX = 80;
const root = document.documentElement;

export function scrollToEnd() {
  if (document.querySelector("[data-follow]")) root.scrollTop = root.scrollHeight;
}

// Runs `change`. A reader who has scrolled up, or has an approval to read, is left in place.
export function followEnd(change) {
  const isAtEnd = root.scrollHeight - root.scrollTop - root.clientHeight < NEAR_END_PX;
  const follows = isAtEnd && ![...document.querySelectorAll(".approval[data-open]")].some(isInView);
  change();
  if (follows) scrollToEnd();
}

function isInView(element) {
  return element.getBoundingClientRect().bottom > 0;
}
