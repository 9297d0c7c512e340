// Changes only what differs, so focus, scrolling, selections and typed text all stay as they are.

const SET_IN_THE_BROWSER = new Set(["open", "aria-busy", "aria-disabled", "aria-invalid", "style"]);

// What has a key is never reused for another: a note must not end up under the wrong approval.
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else if (old.hasAttribute("data-append-only")) {
    appendChildren(old, fresh);
  } else if (!old.hasAttribute("data-keep") || !fresh.hasAttribute("data-keep")) {
    morphAttributes(old, fresh);
    morphChildren(old, fresh);
  }
}

// No child leaves, shrinks or changes places, so none slides to where another was.
function appendChildren(old, fresh) {
  const known = new Map([...old.children].map((node) => [identity(node), node]));
  for (const node of [...fresh.children]) {
    const kept = known.get(identity(node));
    if (!kept) {
      old.append(node);
      continue;
    }
    const endsNow = kept.hasAttribute("data-open") && !node.hasAttribute("data-open");
    if (endsNow) kept.style.minHeight = `${kept.getBoundingClientRect().height}px`;
    morph(kept, node);
  }
}

function morphAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (SET_IN_THE_BROWSER.has(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

function morphChildren(old, fresh) {
  const unused = new Map();
  for (const node of old.childNodes) {
    if (!unused.has(identity(node))) unused.set(identity(node), []);
    unused.get(identity(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [unused.get(identity(node))?.shift(), node]);
  for (const node of [...unused.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    // Moving an element would take its focus away, so the text around it is moved instead.
    while (kept?.nodeType === Node.ELEMENT_NODE && next?.nodeType === Node.TEXT_NODE) {
      const text = next;
      next = text.nextSibling;
      text.remove();
    }
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
    if (kept) morph(kept, node);
  }
}
