// The session's key. Unlike the cookie, it is never sent to another port of this host.

const STORAGE_KEY = `covey-key ${document.querySelector("script[data-root]").dataset.root}`;

export function request(address, options) {
  const headers = { ...options.headers, "Covey-Session-Key": localStorage[STORAGE_KEY] ?? "none" };
  return fetch(address, { ...options, headers });
}

export function forgetKey() {
  localStorage.removeItem(STORAGE_KEY);
  location.reload();
}

// Another tab has signed out, or signed in with another token.
addEventListener("storage", ({ key }) => key === STORAGE_KEY && location.reload());
