// A link cannot carry the session's key, so this asks for the same address again, with the key.
{
  const { root, isPage } = document.currentScript.dataset;
  const NO_KEY = "The header Covey-Session-Key did not reach the server. Let your proxy pass it on.";
  const isText = isPage === undefined;
  const request = new XMLHttpRequest();
  // A page is written while the parser waits, and so loads like any other: scrolling is restored,
  // fields get the focus, and nothing flashes. An address of the API may be an endless stream.
  request.open("GET", location.href, isText);
  request.setRequestHeader("Accept", "text/html");
  request.setRequestHeader("Covey-Session-Key", localStorage[`covey-key ${root}`] ?? "none");
  const text = document.createElement("pre");
  const showText = (content) => {
    text.textContent = content;
    if (document.body) document.body.replaceChildren(text);
    else addEventListener("DOMContentLoaded", () => document.body.replaceChildren(text));
  };
  const showLoss = () => showText("The server did not answer. Reload the page.");
  if (isText) {
    request.onprogress = request.onload = () => showText(request.responseText);
    request.onerror = showLoss;
    request.send();
  } else {
    try {
      request.send();
      const isHtml = request.getResponseHeader("Content-Type")?.startsWith("text/html");
      if (request.getResponseHeader("Covey-Loader")) showText(NO_KEY);
      else if (isHtml) document.write(request.responseText);
      else showText(request.responseText);
    } catch {
      showLoss();
    }
  }
}
