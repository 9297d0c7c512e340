// The session's key. Unlike the cookie, it is never sent to another port of this host.

const SLOT = `covey-key ${document.querySelector("script[data-root]").dataset.root}`;

export function request(address, options) {
  const headers = { ...options.headers, "Covey-Session-Key": localStorage[SLOT] ?? "none" };
  return fetch(address, { ...options, headers });
}

export function forgetKey() {
  localStorage.removeItem(SLOT);
  location.reload();
}

// Another tab has signed out, or signed in with another token.
addEventListener("storage", ({ key }) => key === SLOT && location.reload());
