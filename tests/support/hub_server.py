"""A hub on the loopback interface. It serves folders, counts what it sends, and misbehaves on request."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import quote, unquote, urlsplit

REPO = "owner/model"
SIGNATURE = "Signature=s3cr3t"
BREAKS = ("drop", "stall", "hang-up", "busy")


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        self.token, self.lists_sizes = None, True
        self.fault = lambda name: None
        """For a request, one of BREAKS, or "no-range", "shifted", "resized", "long", "short", "gzip", "forbidden"
        or "page"."""
        self.sent, self.faults, self.requests = Counter(), Counter(), Counter()
        self.lock = threading.Lock()
        self.on_request = lambda name: None

    def publish(self, folder, branch="main"):
        commit = hashlib.sha1(f"{folder}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit], self.branches[branch] = folder, commit
        return commit

    def be_flaky(self):
        """A third of the requests for each file fail, the first included, in each of the ways in turn."""
        kinds = count()
        self.fault = lambda name: BREAKS[next(kinds) % len(BREAKS)] if self.requests[name] % 3 == 1 else None

    def handle_error(self, request, client_address):
        pass  # a client that hangs up


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if match := re.fullmatch(r"/cdn/(\w+)/(.+)", path):
            return self._file(match[1], unquote(match[2]))
        match = re.fullmatch(rf"/api/models/{REPO}/revision/([^/]+)()|/{REPO}/resolve/([^/]+)/(.+)", path)
        if not match or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        revision, name = (unquote(each) for each in match.groups() if each is not None)
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not name:
            return self._listing(commit)
        if not (file := hub.commits[commit] / name).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        if not name.endswith((".safetensors", ".gguf", ".bin")):
            return self._file(commit, name)
        location = f"{hub.url}/cdn/{commit}/{quote(name)}?{SIGNATURE}"
        linked = {"X-Linked-Etag": _etag(commit, name), "X-Linked-Size": file.stat().st_size}
        return self._answer(302, {"Location": location, "X-Repo-Commit": commit, **linked})

    do_HEAD = do_GET

    def _listing(self, commit):
        folder = self.server.commits[commit]
        siblings = [
            {"rfilename": str(file.relative_to(folder))}
            | ({"size": file.stat().st_size} if self.server.lists_sizes else {})
            for file in sorted(folder.rglob("*"))
            if file.is_file()
        ]
        body = json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
        self._send("the listing", self._fault("the listing"), 200, {}, body)

    def _file(self, commit, name):
        size = (file := self.server.commits[commit] / name).stat().st_size
        headers = {"ETag": _etag(commit, name), "X-Repo-Commit": commit}
        if self.command == "HEAD":
            return self._answer(200, headers | {"Content-Length": size})
        fault, status, start, stop = self._fault(name), 200, 0, size
        if fault == "page":
            return self._send(name, fault, 200, {}, b"<html>Please wait</html>")
        if (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")) and fault != "no-range":
            status, start, stop = 206, int(asked[1]), min(int(asked[2] or size) + 1, size)
            start += fault == "shifted"
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size + (fault == 'resized')}"
        with file.open("rb") as handle:
            handle.seek(start)
            body = handle.read(stop - start)
        body = {"long": body + b"\0", "short": body[: len(body) // 2]}[fault] if fault in ("long", "short") else body
        return self._send(
            name, fault, status, headers | ({"Content-Encoding": "gzip"} if fault == "gzip" else {}), body
        )

    def _fault(self, name):
        hub = self.server
        hub.on_request(name)
        with hub.lock:
            hub.requests[name] += 1
            hub.faults[fault := hub.fault(name)] += 1
        return fault

    def _send(self, name, fault, status, headers, body):
        if fault in ("busy", "forbidden"):
            return self._answer(503 if fault == "busy" else 403, {})
        self.close_connection = fault in BREAKS
        if fault == "hang-up":
            return None
        self._answer(status, headers | {"Content-Length": len(body)})
        body = body[: len(body) // 2] if fault in BREAKS else body
        with self.server.lock:
            self.server.sent[name] += len(body)
        self.wfile.write(body)
        if fault == "stall":
            with suppress(OSError):
                self.rfile.read(1)  # until the client gives up
        return None

    def _answer(self, status, headers):
        self.send_response(status)
        for key, value in ({"Content-Length": 0} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()


def _etag(commit, name):
    return json.dumps(hashlib.sha1(f"{commit}{name}".encode()).hexdigest())
