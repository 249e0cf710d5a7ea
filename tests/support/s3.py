"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import functools
import json
import subprocess
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from support.cluster import eventually
from support.ports import free_port
from support.programs import find_programs

BUCKET = "adapters"
PUBLIC_BUCKET = "public"


def keys_of(user):
    """Return a user's keys. They contain `hush`, which tests look for to find a leak."""
    return {"AWS_ACCESS_KEY_ID": f"hush-id-{user}", "AWS_SECRET_ACCESS_KEY": f"hush-key-{user}"}


class S3Server:
    """A server with a private bucket, a public one, and the user `admin`."""

    def __init__(self, folder):
        self._folder = folder
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._reader = None
        self._store = functools.cache(self._connect)

    def __enter__(self):
        self._write_users()
        ports = {"s3.port": self._port, "s3.port.iceberg": 0, "s3.port.grpc": free_port()}
        for part in ("master", "volume", "filer"):
            ports |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
        self._master = f"127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        self._sockets = [f"seaweedfs-*-grpc-{port}.sock" for port in ports.values()]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [
                    *(find_programs()["weed"], "server", "-ip=127.0.0.1", "-dir=.", "-s3"),
                    *("-s3.config=users.json", "-master.telemetry=false", "-master.peers=none"),
                    *("-volume.max=100", "-master.volumeSizeLimitMB=512", "-volume.minFreeSpace=0"),
                    *(f"-{part}.localSocket={part}.sock" for part in ("s3", "filer")),
                    *(f"-{flag}={port}" for flag, port in ports.items()),
                ],
                cwd=self._folder,
                stdout=log,
                stderr=log,
            )
        with contextlib.ExitStack() as failed:
            failed.callback(self.__exit__)
            # It makes a bucket when an administrator first writes to one.
            for bucket in (BUCKET, PUBLIC_BUCKET):
                eventually(lambda b=bucket: _succeeds(obstore.put, self._store(b), "first", b"."))
            failed.pop_all()
        return self

    def __exit__(self, *failure):
        self._process.kill()
        self._process.wait()
        for path in (path for pattern in self._sockets for path in Path("/tmp").glob(pattern)):
            path.unlink()

    def secret(self, user="admin"):
        """Return the values of a Secret, or of environment variables, that lead to this server."""
        return keys_of(user) | {"AWS_ENDPOINT_URL": self.url}

    def rotate(self, user):
        """Let this user read, and revoke the keys of the user of the last call."""
        former = self._reader
        self._reader = user
        access_key, secret_key = keys_of(user).values()
        grant = f"-access_key={access_key} -secret_key={secret_key} -actions=Read,List"
        changes = [f"-user={user} {grant}"]
        if former:
            changes.append(f"-user={former} -delete")
        subprocess.run(
            [find_programs()["weed"], "shell", f"-master={self._master}"],
            input="".join(f"s3.configure {change} -apply\n" for change in changes).encode(),
            cwd=self._folder,
            capture_output=True,
            check=True,
        )
        for keys, works in ((user, True), (former, False)):
            store = self._store(user=keys)
            eventually(lambda s=store, w=works: _succeeds(obstore.head, s, "first") == w)

    def put(self, key, content, bucket=BUCKET):
        obstore.put(self._store(bucket), key, content)

    def upload(self, prefix, folder, bucket=BUCKET):
        """Upload a folder's files under `prefix`, and return their uri."""
        store = self._store(bucket)
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            obstore.put(store, f"{prefix}/{path.relative_to(folder)}", path)
        return f"s3://{bucket}/{prefix}"

    def keys(self, prefix):
        return sorted(found["path"] for found in obstore.list(self._store(), prefix).collect())

    def erase(self, prefix):
        for key in self.keys(prefix):
            obstore.delete(self._store(), key)

    def _connect(self, bucket=BUCKET, user="admin"):
        config = {key.lower(): value for key, value in self.secret(user).items()}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store(bucket, config=config, **options)

    def _write_users(self):
        keys = dict(zip(("accessKey", "secretKey"), keys_of("admin").values(), strict=True))
        admin = {"name": "admin", "credentials": [keys], "actions": ["Admin"]}
        public = {
            "name": "anonymous",
            "actions": [f"{a}:{PUBLIC_BUCKET}" for a in ("Read", "List")],
        }
        (self._folder / "users.json").write_text(json.dumps({"identities": [public, admin]}))


def _succeeds(call, *arguments):
    try:
        call(*arguments)
    except (BaseError, FileNotFoundError):
        return False
    return True
