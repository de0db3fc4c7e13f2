"""A hub on the loopback interface. It serves folders, counts what it sends, and misbehaves on request.

As on the real hub, /resolve redirects: for a file in Git LFS to a signed address on another host, and for a small file
to the hub itself. The headers of its refusals are those that huggingface_hub's `hf_raise_for_status` reads.
"""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPO = "owner/model"
SIGNATURE = "Signature=s3cr3t"
BREAKS = ("drop", "stall", "hang-up", "busy")
OUTSIDER = "hf_outsider"
"""A valid token, whose account may read no private or gated repository."""
RESET_SECONDS = 137
_IN_LFS = (".safetensors", ".gguf", ".bin", ".model")
_REFUSALS = {
    "busy": (503, {}),
    "forbidden": (403, {}),
    "rate-limit": (
        429,
        {
            "RateLimit": f'"resolvers";r=0;t={RESET_SECONDS}',
            "RateLimit-Policy": '"fixed window";"resolvers";q=3000;w=300',
        },
    ),
    "retry-after": (429, {"Retry-After": RESET_SECONDS}),
}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.url = hub, f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        pass  # a client that hangs up


class Hub(_Server):
    def __init__(self):
        super().__init__(self)
        self.cdn = _Server(self)
        self.commits, self.branches = {}, {}
        self.token, self.gated = None, False
        """With a token the repository is private, or if it is gated, anyone may list its files."""
        self.lists_sizes = self.gives_hashes = self.redirects = True
        """Mirrors differ from the hub in these."""
        self.epoch = 0
        """Raising it expires every signed address."""
        self.fault = lambda name: None
        """For a request, one of BREAKS or _REFUSALS, or "no-range", "shifted", "resized", "long", "short", "gzip",
        "flipped" or "page"."""
        self.resolve_fault = lambda name: None
        """For a request to /resolve, one of _REFUSALS."""
        self.sent, self.faults, self.requests, self.resolved = Counter(), Counter(), Counter(), Counter()
        self.cdn_credentials = set()
        self.lock = threading.Lock()
        self.on_request = lambda name: None

    def publish(self, folder, branch="main"):
        commit = hashlib.sha1(f"{folder}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit], self.branches[branch] = folder, commit
        for file in _files_in(folder):
            _hash(file)  # now, so that a large model's first listing does not time out
        return commit

    def be_flaky(self):
        """A third of the requests for each file fail, the first included, in each of the ways in turn."""
        kinds = count()
        self.fault = lambda name: BREAKS[next(kinds) % len(BREAKS)] if self.requests[name] % 3 == 1 else None


@contextmanager
def serving():
    with Hub() as hub, hub.cdn:
        for server in (hub, hub.cdn):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            hub.cdn.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        if self.server is hub.cdn:
            return self._signed(*re.fullmatch(r"/(\w+)/(.+)", path).groups())
        routes = (
            rf"/api/models/{REPO}/revision/([^/]+)()|/(?:{REPO}/resolve|api/resolve-cache/models/{REPO})/([^/]+)/(.+)"
        )
        match = re.fullmatch(routes, path)
        if refusal := self._refusal(bool(match), is_listing="/revision/" in path):
            return self._answer(*refusal)
        revision, name = (unquote(each) for each in match.groups() if each is not None)
        if (commit := hub.branches.get(revision, revision)) not in hub.commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not name:
            return self._listing(commit)
        if not (hub.commits[commit] / name).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        return self._file(commit, name) if path.startswith("/api/") else self._resolve(commit, name)

    do_HEAD = do_GET

    def _refusal(self, exists, is_listing):
        hub, token = self.server.hub, (self.headers["Authorization"] or "").removeprefix("Bearer ")
        if exists and (hub.token in (None, token) or (hub.gated and is_listing)):
            return None
        if exists and hub.gated:
            return 403 if token == OUTSIDER else 401, {"X-Error-Code": "GatedRepo"}
        if token in (hub.token, OUTSIDER):
            return 404, {"X-Error-Code": "RepoNotFound"}
        message = "Invalid credentials in Authorization header" if token else "Invalid username or password."
        return 401, {"X-Error-Message": message}

    def _resolve(self, commit, name):
        hub = self.server.hub
        with hub.lock:
            hub.resolved[name] += 1
            fault = hub.resolve_fault(name)
        if fault:
            return self._answer(*_REFUSALS[fault])
        if not hub.redirects:
            return self._file(commit, name)
        file, place = hub.commits[commit] / name, f"{commit}/{quote(name)}"
        linked = {"X-Repo-Commit": commit} | ({"X-Linked-ETag": f'"{_hash(file)}"'} if hub.gives_hashes else {})
        if not name.endswith(_IN_LFS):
            return self._answer(307, {"Location": f"/api/resolve-cache/models/{REPO}/{place}", **linked})
        only = f"&Range={quote(self.headers['Range'])}" if self.headers["Range"] else ""
        location = f"{hub.cdn.url}/{place}?Expires={hub.epoch}&{SIGNATURE}{only}"
        return self._answer(302, {"Location": location, "X-Linked-Size": file.stat().st_size, **linked})

    def _signed(self, commit, name):
        """An address that was resolved for a range serves only that range."""
        hub, query = self.server.hub, parse_qs(urlsplit(self.path).query)
        hub.cdn_credentials.update(filter(None, [self.headers["Authorization"]]))
        is_valid = SIGNATURE in self.path and query["Expires"] == [str(hub.epoch)]
        if not is_valid or query.get("Range") not in (None, [self.headers["Range"]]):
            return self._answer(403, {})
        return self._file(commit, unquote(name))

    def _listing(self, commit):
        hub = self.server.hub
        siblings = []
        for file in _files_in(folder := hub.commits[commit]):
            entry, size = {"rfilename": str(file.relative_to(folder))}, file.stat().st_size
            hashes = {"blobId": _hash(file)}
            if file.name.endswith(_IN_LFS):
                hashes = {"blobId": "0" * 40, "lfs": {"sha256": _hash(file), "size": size, "pointerSize": 134}}
            siblings.append(entry | {"size": size} | (hashes if hub.gives_hashes else {}) if hub.lists_sizes else entry)
        body = json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode()
        self._send("the listing", self._fault("the listing"), 200, {}, body)

    def _file(self, commit, name):
        size = (file := self.server.hub.commits[commit] / name).stat().st_size
        headers = {"ETag": f'"{_hash(file)}"', "X-Repo-Commit": commit}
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
        body = body[:-1] + bytes([body[-1] ^ 1]) if fault == "flipped" else body
        return self._send(
            name, fault, status, headers | ({"Content-Encoding": "gzip"} if fault == "gzip" else {}), body
        )

    def _fault(self, name):
        hub = self.server.hub
        hub.on_request(name)
        with hub.lock:
            hub.requests[name] += 1
            hub.faults[fault := hub.fault(name)] += 1
        return fault

    def _send(self, name, fault, status, headers, body):
        if fault in _REFUSALS:
            return self._answer(*_REFUSALS[fault])
        self.close_connection = fault in BREAKS
        if fault == "hang-up":
            return None
        self._answer(status, headers | {"Content-Length": len(body)})
        body = body[: len(body) // 2] if fault in BREAKS else body
        with self.server.hub.lock:
            self.server.hub.sent[name] += len(body)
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


def _files_in(folder):
    return sorted(file for file in folder.rglob("*") if file.is_file())


def _hash(file):
    """Return the SHA-256 of a file in Git LFS, or else the SHA-1 of its Git blob."""
    status = file.stat()
    return _hash_of_version(file, status.st_size, status.st_ctime_ns, status.st_blocks * 512)


@cache
def _hash_of_version(file, size, changed, stored_bytes):
    if size - stored_bytes > 10**8:  # the sparse files of a huge model are never read whole
        return hashlib.sha256(bytes(file)).hexdigest()
    start = hashlib.sha256() if file.name.endswith(_IN_LFS) else hashlib.sha1(b"blob %d\0" % size)
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, lambda: start).hexdigest()
