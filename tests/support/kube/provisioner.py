"""Stands in for the default StorageClass: each claim that names no class gets a folder."""

import contextlib
import threading

import httpx

POLL_SECONDS = 0.3


class Provisioner:
    def __init__(self, plane, folder):
        self._plane = plane
        self._folder = folder
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *failure):
        self._stop.set()
        self._thread.join()

    def _follow(self):
        while not self._stop.wait(POLL_SECONDS):
            # Some tests stop the API server.
            with contextlib.suppress(httpx.HTTPError):
                listing = self._plane.http.get("/api/v1/persistentvolumeclaims").raise_for_status()
                for claim in listing.json()["items"]:
                    if not claim["spec"].keys() & {"volumeName", "storageClassName"}:
                        self._provision(claim["metadata"], claim["spec"])

    def _provision(self, metadata, spec):
        name = f"pvc-{metadata['uid']}"
        volume = {
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        }
        # The answer is ignored, since it is a conflict if the volume exists and is not yet bound.
        body = {"metadata": {"name": name}, "spec": volume | self._source(name)}
        self._plane.http.post("/api/v1/persistentvolumes", json=body)

    def _source(self, name):
        return {"hostPath": {"path": str(self._folder / name)}}
