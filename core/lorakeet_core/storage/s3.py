"""Opens an S3 bucket with a Secret's credentials or the process's own, and names its failures."""

import asyncio
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError, NotFoundError, PreconditionError
from obstore.store import S3Store

from lorakeet_core.config.secrets import Secret
from lorakeet_core.errors import AdapterRefused, SourceFault
from lorakeet_core.source_uris import ENDPOINT_PATTERN

if TYPE_CHECKING:
    from obstore.store import S3Config, S3Credential

_BUCKET_URI = re.compile(r"s3://([A-Za-z0-9][-.\w]*)(?:/([^?\x00-\x1f\x7f]*))?", re.ASCII)
_SILENCE = timedelta(seconds=30)
_WHOLE_CALL = timedelta(hours=1)


@dataclass(frozen=True, repr=False)
class _Keys:
    access_key: str
    secret_key: str
    token: str | None

    def __call__(self) -> "S3Credential":
        return {
            "access_key_id": self.access_key,
            "secret_access_key": self.secret_key,
            "token": self.token,
            "expires_at": None,
        }


def split_bucket_uri(uri: str) -> tuple[str, str]:
    """Return the bucket and the folder. As in the AWS CLI, nothing is percent-encoded."""
    parts = _BUCKET_URI.fullmatch(uri)
    folder = (parts[2] or "").rstrip("/") if parts else ""
    if not parts or (folder and {"", ".", ".."} & set(folder.split("/"))):
        raise AdapterRefused(
            "InvalidSource",
            "an S3 source is s3://BUCKET/PREFIX, with no `?`, `..` or `//`. Keys go in a Secret",
        )
    return parts[1], folder


async def open_bucket(bucket: str, secret: Secret, *, allow_ambient: bool) -> S3Store:
    """Open a bucket with the Secret's keys, else the process's if allowed, else unsigned."""
    return await asyncio.to_thread(_open, bucket, secret, allow_ambient)


def _open(bucket: str, secret: Secret, allow_ambient: bool) -> S3Store:
    endpoint = secret.get("AWS_ENDPOINT_URL")
    region = secret.get("AWS_REGION") or secret.get("AWS_DEFAULT_REGION")
    access_key = secret.get("AWS_ACCESS_KEY_ID")
    secret_key = secret.get("AWS_SECRET_ACCESS_KEY")
    keys = None
    if access_key and secret_key:
        keys = _Keys(access_key, secret_key, secret.get("AWS_SESSION_TOKEN"))
    elif access_key or secret_key:
        raise AdapterRefused(
            "InvalidSecret", "the Secret needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    elif allow_ambient and not endpoint:  # Our own keys never go to a server that a tenant chose.
        keys, own_region, endpoint = _ambient()
        region = region or os.environ.get("AWS_REGION") or own_region
    endpoint = endpoint or default_endpoint()
    if endpoint and not _is_endpoint(endpoint):
        raise AdapterRefused("InvalidSecret", "AWS_ENDPOINT_URL should be like https://HOST:PORT")
    if region and not re.fullmatch(r"[-\w]+", region, re.ASCII):
        raise AdapterRefused("InvalidSecret", "AWS_REGION should be like eu-west-1")
    return _connect(bucket, endpoint, region, keys)


def _is_endpoint(text: str) -> bool:
    """Return whether obstore can parse an endpoint. It panics at one that it cannot."""
    try:
        return bool(re.fullmatch(ENDPOINT_PATTERN, text, re.ASCII) and urlsplit(text).port != 0)
    except ValueError:
        return False


def default_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


@functools.lru_cache(maxsize=64)  # A new client reads every root certificate.
def _connect(bucket: str, endpoint: str | None, region: str | None, keys: _Keys | None) -> S3Store:
    config: S3Config = {"skip_signature": keys is None}
    if endpoint:
        config["aws_endpoint_url_s3"] = endpoint.rstrip("/")
    if region:
        config["region"] = region
    with bucket_errors(f"s3://{bucket}"):
        # Given as a provider, keys are not mixed with any in the environment.
        return S3Store(
            bucket,
            config=config,
            credential_provider=keys,
            client_options={"allow_http": True, "timeout": _WHOLE_CALL, "read_timeout": _SILENCE},
            retry_config={"max_retries": 0},
        )


@functools.cache
def _aws_session() -> Any:
    import botocore.session

    return botocore.session.get_session()


def _ambient() -> tuple[_Keys | None, str | None, str | None]:
    """Return the keys, region and endpoint from wherever the AWS CLI would find them."""
    try:
        session = _aws_session()
        found = session.get_credentials()
        frozen = found.get_frozen_credentials() if found else None
        region = session.get_config_variable("region")
        endpoint = default_endpoint() or session.get_scoped_config().get("endpoint_url")
    except Exception as error:  # Each provider fails in its own way, and may quote a token.
        _aws_session.cache_clear()
        message = f"the ambient AWS credentials cannot be had ({type(error).__name__})"
        raise SourceFault("SourceDenied", message) from None
    keys = _Keys(frozen.access_key, frozen.secret_key, frozen.token) if frozen else None
    return keys, region, endpoint


@contextmanager
def bucket_errors(place: str) -> Iterator[None]:
    """Turn obstore's errors into refusals, without its text: S3 quotes the keys that it refuses."""
    try:
        yield
    except (BaseError, FileNotFoundError, ValueError) as error:
        raise _refusal(place, error) from None


def _refusal(place: str, error: Exception) -> AdapterRefused:
    text = str(error)
    status = re.search(r"status code: (\d{3})", text)
    code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
    answer = " ".join(found[1] for found in (status, code) if found)
    if isinstance(error, PreconditionError):
        return AdapterRefused("SourceChanging", f"{place} changed while it was read")
    if isinstance(error, NotFoundError | FileNotFoundError) or answer.startswith("404"):
        return AdapterRefused("SourceNotFound", f"there is no {place} ({answer or 404})")
    if answer.startswith(("401", "403")):
        return AdapterRefused("SourceDenied", f"{place} answers {answer}: check the credentials")
    if "redirect without LOCATION" in text or answer == "400 AuthorizationHeaderMalformed":
        return AdapterRefused("SourceUnreadable", f"{place} is in another region: set AWS_REGION")
    if answer.startswith("4") and not answer.startswith(("408", "429")):
        return AdapterRefused("SourceUnreadable", f"{place} answers {answer}")
    if "certificate" in text.lower():
        return AdapterRefused("SourceUnreadable", f"the certificate of {place} is not trusted")
    if "Invalid path" in text or "InvalidPath" in text:
        return AdapterRefused("SourceUnreadable", f"{place} has a key with `//` or `..` in it")
    cause = f"answers {answer}" if answer else "cannot be reached, or stopped answering"
    return SourceFault("SourceUnavailable", f"{place} {cause}")
