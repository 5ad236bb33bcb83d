"""python issuer.py URL: an OpenID provider that signs in whoever is named in `login_hint`."""

import base64
import hashlib
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

URL = sys.argv[1]
# An RSA key from two well-known primes. It protects nothing, and needs no library.
P, Q, E = 2**1279 - 1, 2**2203 - 1, 65537
SIZE = ((P * Q).bit_length() + 7) // 8
SHA256_DIGEST_INFO = bytes.fromhex("3031300d060960864801650304020105000420")


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def token(claims: dict[str, object]) -> str:
    """A JWT with the algorithm RS256."""
    parts = ({"alg": "RS256", "kid": "key"}, claims)
    signed = ".".join(encode(json.dumps(part).encode()) for part in parts)
    digest = b"\0" + SHA256_DIGEST_INFO + hashlib.sha256(signed.encode()).digest()
    padded = int.from_bytes(b"\0\1" + digest.rjust(SIZE - 2, b"\xff"))
    signature = pow(padded, pow(E, -1, (P - 1) * (Q - 1)), P * Q)
    return f"{signed}.{encode(signature.to_bytes(SIZE))}"


class Handler(BaseHTTPRequestHandler):
    def reply(self, code: int, body: object, **headers: str) -> None:
        self.send_response(code)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self) -> None:
        target = urlsplit(self.path)
        query = dict(parse_qsl(target.query))
        if target.path == "/login":
            # The code carries all that the token will say, so nothing need be remembered.
            email = query["login_hint"]
            claims = {"sub": email, "email": email, "aud": query["client_id"]}
            answer = urlencode({"code": json.dumps(claims), "state": query["state"]})
            self.reply(302, {}, Location=f"{query['redirect_uri']}?{answer}")
        elif target.path == "/keys":
            numbers = {"n": encode((P * Q).to_bytes(SIZE)), "e": encode(E.to_bytes(3))}
            self.reply(200, {"keys": [{"kty": "RSA", "kid": "key", **numbers}]})
        else:
            paths = {"authorization_endpoint": "/login", "token_endpoint": "/token"}
            paths |= {"issuer": "", "jwks_uri": "/keys"}
            self.reply(200, {name: URL + path for name, path in paths.items()})

    def do_POST(self) -> None:
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        claims = {"iss": URL, "exp": int(time.time()) + 3600, "email_verified": True}
        tokens = {"access_token": "unused", "id_token": token(claims | json.loads(form["code"]))}
        self.reply(200, {"token_type": "Bearer", "expires_in": 3600, **tokens})


ThreadingHTTPServer(("", urlsplit(URL).port or 80), Handler).serve_forever()
