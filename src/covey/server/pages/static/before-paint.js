// This runs before the first paint, so that neither the token nor the wrong theme is ever shown.
{
  const address = new URL(location);
  if (address.searchParams.has("token")) {
    address.searchParams.delete("token");
    history.replaceState(null, "", address);
  }
  const { root, newKey } = document.currentScript.dataset;
  if (newKey) localStorage[`covey-key ${root}`] = newKey;
  document.documentElement.dataset.theme = localStorage.getItem("covey-theme") ?? "";
}
