"""An OpenID Connect provider on loopback that signs in whoever `claims` describes."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

CLIENT, SECRET = "kernelhub", "a secret of the client"


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.claims, self.challenge = f"http://127.0.0.1:{self.server_port}", {}, None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @property
    def environment(self):
        names = {"ISSUER": self.url, "CLIENT_ID": CLIENT, "CLIENT_SECRET": SECRET, "DOMAINS": "example.org"}
        return {f"KERNELHUB_OIDC_{name}": value for name, value in names.items()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts, provider = urlsplit(self.path), self.server
        query = dict(parse_qsl(parts.query))
        if parts.path == "/authorization":
            provider.challenge = query["code_challenge"]
            self.answer(
                {}, 302, Location=f"{query['redirect_uri']}?{urlencode({'code': 'c', 'state': query['state']})}"
            )
        elif parts.path == "/userinfo":
            self.answer(provider.claims)
        else:
            endpoints = {
                f"{name}_endpoint": f"{provider.url}/{name}" for name in ("authorization", "token", "userinfo")
            }
            self.answer({"issuer": provider.url, **endpoints})

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode().rstrip("=")
        genuine = (form["client_id"], form["client_secret"], proof) == (CLIENT, SECRET, self.server.challenge)
        self.answer({"access_token": "t", "token_type": "Bearer"}, 200 if genuine else 401)

    def answer(self, body, status=200, **headers):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
