"""Web servers on loopback that can be told to fail: plain files, a hub, and a front for S3."""

import hashlib
import http.client
import io
import json
import re
import ssl
import tarfile
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

# These faults send half of a body, and then close the connection or wait for `Site.go_on`.
CUT = "cut"
HANG = "hang"


@dataclass
class Answer:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def redirect(to):
    return Answer(307, headers={"Location": to})


def tar_of(folder, inside=".", mode="w:gz"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        archive.add(folder, inside)
    return packed.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        site = self.server.site
        site.requests.append((self.command, self.path, self.headers))
        fault = site.take_fault(self.command, self.path)
        answer = fault if isinstance(fault, Answer) else site.answer(self)
        self.send_response(answer.status)
        for name, value in ({"Content-Length": len(answer.body)} | answer.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            end = len(answer.body) // 2 if fault in (CUT, HANG) else None
            self.wfile.write(answer.body[:end])
            if fault == HANG:
                site.go_on.wait()

    do_GET = serve
    do_HEAD = serve
    do_PUT = serve
    do_POST = serve

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class Site:
    """A web server. `files` maps a path to bytes or an Answer. With `authority`, it uses TLS."""

    def __init__(self, authority=None):
        self.files = {}
        self.requests = []
        self.authorization = None
        self.go_on = threading.Event()
        self._faults = []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.site = self
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        scheme = "https" if authority else "http"
        self.url = f"{scheme}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self.go_on.set()
        self._server.shutdown()
        self._server.server_close()

    def put(self, path, content):
        """Serve `content` at `path`, and return its URL."""
        self.files[path] = content
        return self.url + path

    def fail(self, part, *faults, method="GET"):
        """Fail the next requests whose path has `part`, with a status, an Answer, CUT or HANG."""
        self._faults += [(method, part, Answer(f) if isinstance(f, int) else f) for f in faults]

    def take_fault(self, method, path):
        for fault in self._faults:
            if fault[0] == method and fault[1] in path:
                self._faults.remove(fault)
                return fault[2]
        return None

    def gets(self, part=""):
        """Return the headers of each GET so far whose path has `part`."""
        return [sent for method, path, sent in self.requests if method == "GET" and part in path]

    def answer(self, request):
        if self.authorization not in (None, request.headers["Authorization"]):
            return Answer(401)
        content = self.files.get(request.path, Answer(404))
        if isinstance(content, Answer):
            return content
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if request.headers["Range"] and request.headers["If-Range"] == headers["ETag"]:
            start = int(re.search(r"\d+", request.headers["Range"])[0])
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            return Answer(206, content[start:], headers)
        return Answer(200, content, headers)


class Hub(Site):
    """Imitates the Hugging Face Hub, which lists in pages and sends weights from another host."""

    PAGE = 3

    def __init__(self, storage):
        super().__init__()
        self.storage = storage
        self.moved = {}
        self._branches = {}
        self._commits = {}

    def push(self, repo, folders, branch="main"):
        """Commit `folders`, keyed by their path in the repository, and return the commit's id."""
        commit = f"{len(self._commits):040x}"
        self._commits[repo, commit] = {
            f"{inside}/{path.relative_to(folder)}".lstrip("/"): path.read_bytes()
            for inside, folder in folders.items()
            for path in Path(folder).rglob("*")
            if path.is_file()
        }
        self._branches[repo, branch] = commit
        return commit

    def answer(self, request):
        url = urlsplit(request.path)
        repo, verb, revision, path = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", url.path
        ).groups()
        if repo in self.moved:
            return redirect(request.path.replace(repo, self.moved[repo]))
        is_let_in = self.authorization in (None, request.headers["Authorization"])
        if not (is_let_in and any(repo == known for known, _ in self._commits)):
            return Answer(401)
        commit = self._branches.get((repo, unquote(revision)), revision)
        if (files := self._commits.get((repo, commit))) is None:
            return Answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return Answer(body=json.dumps({"id": repo, "sha": commit}).encode())
        if verb == "tree":
            return self._page(files, unquote(path), url)
        content = files[unquote(path)]
        if not path.endswith(".safetensors"):
            return Answer(body=content)
        return redirect(self.storage.put(f"/{_checksum(content)}?Signature=hush%2F~", content))

    def _page(self, files, folder, url):
        entries = {}
        start = f"{folder}/".lstrip("/")
        for path, content in sorted(files.items()):
            if path.startswith(start):
                name, is_deeper, _ = path.removeprefix(start).partition("/")
                entry = {"type": "directory" if is_deeper else "file", "size": len(content)}
                large = {"lfs": {"oid": _checksum(content)}} if name.endswith("safetensors") else {}
                entries[name] = entry | large | {"path": start + name}
        if not entries:
            return Answer(404, headers={"X-Error-Code": "EntryNotFound"})
        first = int(parse_qs(url.query).get("cursor", [0])[0])
        link = f'<{self.url}{url.path}?cursor={first + self.PAGE}>; rel="next"'
        page = list(entries.values())[first : first + self.PAGE]
        headers = {"Link": link} if first + self.PAGE < len(entries) else {}
        return Answer(body=json.dumps(page).encode(), headers=headers)


class S3Front(Site):
    """A proxy in front of S3. It passes each request on unchanged, so that its signature holds."""

    def __init__(self, server, authority=None):
        super().__init__(authority)
        self._behind = server.url.removeprefix("http://")

    def answer(self, request):
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        connection = http.client.HTTPConnection(self._behind)
        connection.request(request.command, request.path, body, dict(request.headers))
        with connection.getresponse() as reply:
            kept = ("etag", "last-modified", "content-range")
            headers = {key: value for key, value in reply.getheaders() if key.lower() in kept}
            answer = Answer(reply.status, reply.read(), headers)
        connection.close()
        return answer


def _checksum(content):
    return hashlib.sha256(content).hexdigest()
