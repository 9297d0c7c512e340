"""Playwright has no telemetry. covey stops Chromium's own traffic."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.server.conftest import serve  # noqa: F401

SHOP = """<title>Shop</title>
<form method=post action=/order>
  <input name=item aria-label=Item style="position:absolute;left:0;top:0;width:200px;height:40px">
  <button style="position:absolute;left:300px;top:0;width:100px;height:40px">Order</button>
  <select name=size style="margin-top:60px"><option value=s>Small<option value=l>Large</select>
</form>
<a class=more href=/about>About</a> <a class=more href=/about?new target=_blank>Tab</a>"""


class Site(ThreadingHTTPServer):
    """`pages` holds HTML, or a status and headers, by path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.pages = {"/": SHOP, "/about": "<title>About</title>We sell kettles."}
        self.connections = 0
        self.asked, self.orders, self.headers = [], [], []


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.connections += 1
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.headers.append(self.headers)
        self._send(self.server.pages.get(self.path.partition("?")[0], (404, {})))

    def do_POST(self):
        order = self.rfile.read(int(self.headers["content-length"])).decode()
        self.server.orders.append(order)
        self._send(f"<title>Thanks</title><p id=receipt>{order.replace('&', ' ')}</p>")

    def _send(self, page):
        status, headers = (200, {}) if isinstance(page, str) else page
        self.send_response(status)
        for name, value in {"content-type": "text/html", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(page.encode() if isinstance(page, str) else b"Nothing.")


def _served():
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


site = pytest.fixture(_served, name="site")
other = pytest.fixture(_served, name="other")


@pytest.fixture(autouse=True)
def _stays_here_and_leaves_nothing(monkeypatch):
    """No name but the machine's own is looked up, and no process outlives a test."""
    outside, look_up = [], socket.getaddrinfo

    def only_here(host, *rest, **more):
        if host not in ("127.0.0.1", "localhost"):
            outside.append(host)
            raise socket.gaierror("not in a test")
        return look_up(host, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", only_here)
    yield
    assert outside == []
    children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
    assert "".join(children) == ""
