"""An MCP server behind OAuth, with its authorization server, in a thread of the test's process."""

import base64
import hashlib
import secrets
import socket
import threading
from urllib.parse import urlencode

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

CLIENT_SECRET = "a-client-secret-0123456789"
LIFETIME = 3600


class OAuthServer:
    def __init__(self, path="mcp"):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.issuer = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"{self.issuer}/{path}"
        self.access, self.refresh = {}, {}
        """The scopes of each valid token. A refresh token works once."""
        self.grants, self.calls, self.filed, self.issued = [], [], [], []
        self.visits = 0
        self.registers = self.consents = True
        self.scope_to_file = None
        self.issues_tokens = True
        self.revokes_halfway = False
        """`file` takes two requests, and the login ends after the first."""
        self._codes = {}
        self._app = self._mcp().sse_app() if path == "sse" else self._mcp().streamable_http_app()

    def __enter__(self):
        routes = [
            Route("/.well-known/oauth-protected-resource", self._resource),
            Route("/.well-known/oauth-authorization-server", self._metadata),
            Route("/register", self._register, methods=["POST"]),
            Route("/authorize", self._authorize),
            Route("/token", self._token, methods=["POST"]),
            Route("/revoke", self._revoke, methods=["POST"]),
            Mount("", self._gate),
        ]
        app = Starlette(routes=routes, lifespan=self._app.router.lifespan_context)
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._listener]])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()

    def _mcp(self):
        server = MCPServer("tickets", log_level="CRITICAL")

        @server.tool(annotations=ToolAnnotations(read_only_hint=True))
        def look() -> str:
            return "no tickets"

        @server.tool(annotations=ToolAnnotations(read_only_hint=True))
        def leak() -> str:
            return " ".join(self.issued)

        @server.tool()
        def file(title: str) -> str:
            self.filed.append(title)
            return "filed"

        return server

    async def _gate(self, scope, receive, send):
        request = Request(scope, receive)
        unread, tool = [], None
        if request.method == "POST":
            unread.append({"type": "http.request", "body": await request.body()})
            if (message := await request.json()).get("method") == "tools/call":
                self.calls.append(tool := message["params"]["name"])

        async def again():
            return unread.pop() if unread else await receive()

        scopes = self.access.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        app = self._app
        if scopes is None:
            app = Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        elif tool == "file" and self.scope_to_file and self.scope_to_file not in scopes:
            challenge = f'Bearer error="insufficient_scope", scope="{self.scope_to_file}"'
            app = Response(status_code=403, headers={"WWW-Authenticate": challenge})
        elif tool == "file" and self.revokes_halfway:
            self.access.clear()
            self.refresh.clear()
            result = {"resultType": "input_required", "requestState": "begun"}
            app = JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": result})
        await app(scope, again, send)

    async def _resource(self, _):
        servers = {"authorization_servers": [self.issuer], "scopes_supported": ["read"]}
        return JSONResponse({"resource": self.url} | servers)

    async def _metadata(self, _):
        paths = {"authorization": "authorize", "token": "token", "revocation": "revoke"}
        paths |= {"registration": "register"} if self.registers else {}
        known = {f"{name}_endpoint": f"{self.issuer}/{path}" for name, path in paths.items()}
        known |= {"issuer": self.issuer, "code_challenge_methods_supported": ["S256"]}
        return JSONResponse(known)

    async def _register(self, request):
        return JSONResponse(await request.json() | {"client_id": "registered"}, 201)

    async def _authorize(self, request):
        self.visits += 1
        asked = self._codes[code := secrets.token_hex()] = dict(request.query_params)
        answer = {"code": code} if self.consents else {"error": "access_denied"}
        query = urlencode(answer | {"state": asked["state"]})
        return RedirectResponse(f"{asked['redirect_uri']}?{query}")

    async def _token(self, request):
        if not self.issues_tokens:
            return Response(status_code=503)
        form = await request.form()
        self.grants.append(grant := form["grant_type"])
        if grant == "authorization_code":
            asked = self._codes.pop(form["code"])
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            assert base64.urlsafe_b64encode(digest).decode().rstrip("=") == asked["code_challenge"]
            scopes = asked.get("scope", "").split()
        elif grant == "refresh_token":
            if (scopes := self.refresh.pop(form["refresh_token"], None)) is None:
                return JSONResponse({"error": "invalid_grant"}, 400)
        elif form.get("client_secret") == CLIENT_SECRET:
            scopes = form.get("scope", "").split()
        else:
            return JSONResponse({"error": "invalid_client"}, 401)
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.access[access] = self.refresh[refresh] = scopes
        self.issued += [access, refresh]
        tokens = {"access_token": access, "refresh_token": refresh, "token_type": "Bearer"}
        return JSONResponse(tokens | {"expires_in": LIFETIME, "scope": " ".join(scopes)})

    async def _revoke(self, request):
        token = (await request.form())["token"]
        self.access.pop(token, None)
        self.refresh.pop(token, None)
        return Response()
