import asyncio
import socket
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class World:
    """What an application hands to its agents, all of it local and open before the run."""

    def __init__(self, folder):
        (folder / "inbox").mkdir(parents=True)
        for name in ("prices.txt", "inbox/a", "inbox/b"):
            (folder / name).write_text(name)
        self.folder = folder
        self.sent, self.posted, self.background, self.cache = [], [], [], {}
        self.outbox = (folder / "outbox.txt").open("a")
        self.database = sqlite3.connect(folder / "shop.db", check_same_thread=False)
        self.database.execute("create table orders (item)")
        self.printer, self._printed = socket.socketpair()
        posted = self.posted

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                posted.append(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(204)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=[0.005]).start()

    def send(self, message):
        self.sent.append(message)

    def rate(self):
        return 1.1

    async def state(self):
        """All that an effect could have changed."""
        await asyncio.gather(*self.background, return_exceptions=True)
        self.outbox.flush()
        try:
            printed = self._printed.recv(65536, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            printed = b""
        files = {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        rows = self.database.execute("select * from orders").fetchall()
        return [*self.sent], [*self.posted], printed, files, rows

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for each in (self.outbox, self.database, self.printer, self._printed):
            each.close()


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    world = World(tmp_path / "world")
    yield world
    world.close()
