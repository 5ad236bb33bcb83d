"""Runs in a pod: what a user's browser does with a session. It prints the outcome as JSON.

python browser.py URL login EMAIL        the last status, and the cookies that it has then
python browser.py URL get HEADERS        the status of URL/api/contents
python browser.py URL run HEADERS CODE   what CODE prints in a new kernel
"""

import json
import sys
from http.client import HTTPConnection
from importlib import import_module
from urllib.parse import urlencode, urlsplit

URL, COMMAND, *ARGUMENTS = sys.argv[1:]


def send(method: str, url: str, headers: dict[str, str]) -> tuple[int, str, bytes]:
    """Follows no redirect, and adds the answer's cookies to `headers`."""
    target = urlsplit(url)
    connection = HTTPConnection(target.netloc, timeout=60)
    connection.request(method, f"{target.path}?{target.query}", headers=headers)
    answer = connection.getresponse()
    pairs = headers.get("Cookie", "").split("; ")
    pairs += [each.partition(";")[0] for each in answer.headers.get_all("Set-Cookie", [])]
    jar = {pair.partition("=")[0]: pair for pair in pairs if pair}
    headers["Cookie"] = "; ".join(jar.values())
    return answer.status, answer.headers.get("Location", ""), answer.read()


def login(email: str) -> object:
    headers: dict[str, str] = {}
    _, issuer, _ = send("GET", f"{URL}/", headers)
    _, callback, _ = send("GET", f"{issuer}&{urlencode({'login_hint': email})}", {})
    # No ingress controller runs, so the session's public address is turned into its Service's.
    inside = urlsplit(callback)._replace(netloc=urlsplit(URL).netloc).geturl()
    return send("GET", inside, headers)[0], headers


def get(headers: str) -> object:
    return send("GET", f"{URL}/api/contents", json.loads(headers))[0]


def run(headers: str, code: str) -> object:
    status, _, body = send("POST", f"{URL}/api/kernels", json.loads(headers))
    assert status == 201, (status, body)
    channels = f"ws{URL.removeprefix('http')}/api/kernels/{json.loads(body)['id']}/channels"
    # Jupyter's image has this package, and the environment that checks these types has not.
    connect = import_module("websocket").create_connection
    socket = connect(channels, timeout=120, header=json.loads(headers), suppress_origin=True)
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "e2e", "version": "5.3"}
    request = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}}
    socket.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
    while (message := json.loads(socket.recv()))["msg_type"] != "stream":
        pass
    return message["content"]["text"]


print(json.dumps(globals()[COMMAND](*ARGUMENTS)))
