"""Serves the built images, so that the guest pulls only the layers that its disk lacks."""

import contextlib
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.guest.images import IMAGES
from support.guest.machine import HOST, REGISTRY_PORT


class _Pulls(BaseHTTPRequestHandler):
    """Answers /v2/NAME/manifests/TAG, whatever the tag, and /v2/NAME/blobs/DIGEST."""

    def do_HEAD(self):
        _, _, name, kind, digest = self.path.partition("?")[0].split("/")
        self.blob = IMAGES / name / digest.removeprefix("sha256:")
        media_type = "application/octet-stream"
        if kind == "manifests":
            self.blob = IMAGES / name / "manifest.json"
            digest = f"sha256:{hashlib.sha256(self.blob.read_bytes()).hexdigest()}"
            media_type = "application/vnd.oci.image.manifest.v1+json"
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(self.blob.stat().st_size))
        self.send_header("Docker-Content-Digest", digest)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        with self.blob.open("rb") as blob:
            shutil.copyfileobj(blob, self.wfile)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def registry():
    with ThreadingHTTPServer((HOST, REGISTRY_PORT), _Pulls) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()
