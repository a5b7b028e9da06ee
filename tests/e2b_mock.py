"""A server on loopback with the routes and shapes of AgentENV's API, and of envd behind its proxy.

Each of its machines is a local sandbox, so what a test runs on it stays confined.
"""

import base64
import json
import shlex
import struct
import tempfile
import threading
from contextlib import suppress
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from megak3.sandbox import E2B, Bubblewrap, Limits

KEY, TEMPLATE = "e2b_000000", "base"
MACHINE = Bubblewrap(Limits(seconds=120, processes=128, output=4 << 20))  # roomier than any test's limits


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.machines, self.snapshots, self.uploads, self.requests = {}, {}, {}, []
        self.numbers, self.folder = count(), tempfile.TemporaryDirectory()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def backend(self, limits=None, **changes):
        settings = {"url": f"http://127.0.0.1:{self.server_port}", "template": TEMPLATE, "api_key": KEY}
        return E2B(limits=limits or Limits(), **settings | changes)

    def stop(self):
        self.shutdown()
        self.server_close()
        self.folder.cleanup()

    def add(self, machine):
        self.machines[name := f"machine{next(self.numbers)}"] = machine
        return described(name)

    def manage(self, method, path, body):
        self.requests.append((method, path, body))
        folder = Path(self.folder.name)
        match method, *path.removeprefix("/v2").strip("/").split("/"):
            case "POST", "sandboxes" if body["templateID"] == TEMPLATE:
                return 201, self.add(MACHINE.create())
            case "POST", "sandboxes" if body["templateID"] in self.snapshots:
                return 201, self.add(MACHINE.restore(self.snapshots[body["templateID"]], folder))
            case "POST", "sandboxes":
                return refusal(400, "template not found")
            case "DELETE", "templates", name if self.snapshots.pop(name, None):
                return 204, None
            case "DELETE", "sandboxes", name if name in self.machines:
                return 204, self.machines.pop(name).kill()
            case "POST", "sandboxes", name, action if machine := self.machines.get(name):
                if action == "connect":
                    status = 201 if machine.state == "paused" else 200
                    machine.resume()
                    return status, described(name)
                if machine.state == "paused":
                    return refusal(409, "sandbox is paused")
                if action == "fork":
                    return 201, [{"sandbox": self.add(machine.fork())} for _ in range(body.get("count", 1))]
                if action == "snapshots":
                    self.snapshots[name := f"snapshot{next(self.numbers)}"] = machine.snapshot(folder)
                    return 201, {"snapshotID": name, "names": []}
                if action in ("pause", "timeout"):
                    return 204, machine.pause() if action == "pause" else None
        return refusal(404, "not found")

    def start(self, name, process):
        """A local sandbox's /tmp lasts for one command, so an upload waits for the next."""
        path, data = self.uploads.pop(name, ("/dev/null", b""))
        result = self.machines[name].run(
            f"cat >{path}; {shlex.join([process['cmd'], *process['args']])}", data
        )
        yield {"start": {"pid": 30_000}}
        for stream in "stdout", "stderr":
            data = getattr(result, stream).encode()
            for at in range(0, len(data), 32 << 10):
                yield {"data": {stream: base64.b64encode(data[at : at + (32 << 10)]).decode()}}
        killed = result.exit_code == 128 + 9
        yield {"end": {"exitCode": -1 if killed else result.exit_code, "exited": not killed}}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        url, body, server = urlsplit(self.path), self.body(), self.server
        if not (name := self.headers["E2b-Sandbox-Id"]):
            if self.headers["X-API-Key"] != KEY:
                return self.answer(*refusal(401, "invalid API key"))
            return self.answer(*server.manage(self.command, url.path, json.loads(body or "{}")))
        if name not in server.machines or server.machines[name].state != "running":
            return self.answer(*refusal(502, "sandbox not found"))
        if self.headers["X-Access-Token"] != described(name)["envdAccessToken"]:
            return self.answer(*refusal(401, "invalid access token"))
        if url.path == "/files":
            head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            (part,) = message_from_bytes(head + body, policy=policy.HTTP).iter_parts()
            (path,) = parse_qs(url.query)["path"]
            server.uploads[name] = path, part.get_payload(decode=True)
            return self.answer(200, [{"name": Path(path).name, "path": path, "type": "file"}])
        assert url.path == "/process.Process/Start"
        events = [(0, {"event": x}) for x in server.start(name, json.loads(body[5:])["process"])]
        frames = [(flag, json.dumps(message).encode()) for flag, message in [*events, (2, {})]]
        self.send(200, b"".join(struct.pack(">BI", flag, len(x)) + x for flag, x in frames), "connect+json")

    do_DELETE = do_POST

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)

    def answer(self, status, value):
        self.send(status, b"" if value is None else json.dumps(value).encode(), "json")

    def send(self, status, data, kind):
        self.send_response(status)
        self.send_header("Content-Type", f"application/{kind}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        with suppress(ConnectionError):  # the client hangs up on a flood
            super().handle()

    def log_message(self, *_):
        pass


def described(name):
    facts = {"templateID": TEMPLATE, "clientID": "", "envdVersion": "0.5.4"}
    return facts | {"sandboxID": name, "envdAccessToken": f"token-{name}"}


def refusal(code, message):
    return code, {"code": code, "message": message}
