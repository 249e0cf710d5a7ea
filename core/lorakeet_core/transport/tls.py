"""A certificate that may be renewed while the process runs, and the contexts that use it."""

import logging
import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lorakeet_core.errors import SetupError

# These are the keys of a Secret as cert-manager writes it.
CERTIFICATE = "tls.crt"
KEY = "tls.key"
AUTHORITIES = "ca.crt"

# These are OpenSSL's X509_V_ERR codes.
_CAUSES = {
    9: "is not valid yet",
    10: "has expired",
    62: "is not for the name {name}",
    **dict.fromkeys((2, 7, 18, 19, 20, 21), f"is foreign: no CA in {AUTHORITIES} has issued it"),
}

log = logging.getLogger(__name__)


class Tls:
    """Each new connection takes `server` or `client` afresh, and open ones are left alone."""

    def __init__(self, source: str, name: str | None = None) -> None:
        """Pods are called by IP, so all prove one `name`. With none, this can only serve."""
        self.source = source
        self.name = name
        self.server: ssl.SSLContext | None = None
        # Until there is a CA, this trusts nobody.
        self.client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.problem = ""
        """Why the last files were refused. Those before them are then still in use."""
        self._files: Mapping[str, bytes] = {}

    def load(self, files: Mapping[str, bytes]) -> bool:
        """Use these files if a caller would accept them now, and return whether it would."""
        try:
            server, client = self._contexts(files)
        except SetupError as error:
            if str(error) != self.problem:
                log.warning("the certificate in %s is refused: %s", self.source, error)
            self.problem = str(error)
            return False
        if files != self._files or self.problem:
            self.server = server
            self.client = client
            self._files = files
            log.info("using the certificate in %s", self.source)
        self.problem = ""
        return True

    def _contexts(self, files: Mapping[str, bytes]) -> tuple[ssl.SSLContext, ssl.SSLContext]:
        # With no CA, a certificate vouches for itself, which still checks its dates.
        trusted = AUTHORITIES if self.name else CERTIFICATE
        for name in (CERTIFICATE, KEY, trusted):
            if not files.get(name):
                raise SetupError(f"{name} is missing")
        server = _server_context(files[CERTIFICATE], files[KEY])
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        client.minimum_version = ssl.TLSVersion.TLSv1_3
        client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        client.check_hostname = bool(self.name)
        try:
            client.load_verify_locations(cadata=files[trusted].decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise SetupError(f"{trusted} holds no certificate in PEM") from None
        try:
            _shake_hands(server, client, self.name)
        except ssl.SSLError as error:
            raise SetupError(f"it {self._fault(error)}") from None
        return server, client

    def refusal(self, error: ssl.SSLError) -> str:
        """Say why a handshake with another pod failed."""
        if self.server is None:
            return f"the caller's own certificate is refused: {self.problem}"
        return f"its certificate {self._fault(error)}"

    def _fault(self, error: ssl.SSLError) -> str:
        if not isinstance(error, ssl.SSLCertVerificationError):
            if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                return "is missing: it answers in plain text"
            return f"could not be checked: {error.reason or error}"
        cause = _CAUSES.get(error.verify_code, "is not valid: {detail}")
        return cause.format(name=self.name, detail=error.verify_message)


def request_options(url: str, tls: Tls | None) -> dict[str, Any]:
    """Return aiohttp's arguments for a call to a pod. With `tls`, no URL can make it plain."""
    if tls is None:
        return {"url": url}
    secure = "https://" + url.partition("://")[2]
    return {"url": secure, "ssl": tls.client, "server_hostname": tls.name}


def _server_context(certificate: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # The ssl module reads a key only from a path, and this one leads to no disk.
    with os.fdopen(os.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(certificate + b"\n" + key)
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            raise SetupError(
                f"{CERTIFICATE} and {KEY} are not a certificate and its unencrypted key, in PEM"
            ) from None
    return context


def _shake_hands(server: ssl.SSLContext, client: ssl.SSLContext, name: str | None) -> None:
    """Connect the two in memory, so that OpenSSL judges the certificate as a caller's will."""
    up = ssl.MemoryBIO()
    down = ssl.MemoryBIO()
    caller = client.wrap_bio(down, up, server_hostname=name)
    callee = server.wrap_bio(up, down, server_side=True)
    for side in (caller, callee):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    caller.do_handshake()
