"""s3:// sources, against SeaweedFS."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.storage import s3 as buckets
from support.s3 import PUBLIC_BUCKET, keys_of
from support.sites import CUT, Answer, S3Front, Site


@pytest.fixture
def front(s3):
    with S3Front(s3) as front:
        front.secret = keys_of("admin") | {"AWS_ENDPOINT_URL": front.url}
        yield front


@pytest.fixture
def ambient(monkeypatch):
    def ambient(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        buckets._aws_session.cache_clear()

    yield ambient
    buckets._aws_session.cache_clear()


@pytest.mark.parametrize("prefix", ["plain", "run 1/best+é=%20#[1]"])
async def test_only_needed_files_are_fetched(s3, front, fetch, a, tiny_adapters, tmp_path, prefix):
    folder = shutil.copytree(a, tmp_path / "checkpoint")
    for name in ("adapter_model.bin", "optimizer.pt", "vocab.json"):
        (folder / name).write_text(name)
    uri = s3.upload(prefix, folder)
    for neighbour in (f"{prefix}2", f"{prefix}/checkpoint-1"):
        s3.upload(neighbour, tiny_adapters["b"])
    assert await fetch(uri + "/", secret=front.secret) == revision_digest(folder)
    fetched = [path.rpartition("/")[2] for _, path, _ in front.requests if "list-type" not in path]
    assert fetched == ["adapter_config.json", "adapter_model.safetensors", "vocab.json"]


async def test_a_listing_of_several_pages(s3, front, fetch, a):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: s3.put(f"long/{n}.log", b""), range(1001)))
    assert await fetch(s3.upload("long", a), secret=front.secret) == revision_digest(a)
    assert front.gets("continuation-token")


async def test_faults_that_pass_are_retried(s3, front, fetch, refused, a):
    uri = s3.upload("faults", a)
    front.fail("list-type", 503, CUT)
    front.fail("adapter_model", CUT, 429, 500)
    assert await fetch(uri, secret=front.secret) == revision_digest(a)
    front.fail("adapter_model", *[Answer(503, b"<Code>SlowDown</Code>")] * 4)
    cause = await refused(uri, secret=front.secret)
    assert cause == f"SourceUnavailable: {uri}/adapter_model.safetensors answers 503 SlowDown"


async def test_an_overwrite_meanwhile_is_noticed(s3, front, refused, a, tiny_adapters):
    def overwrite_then_answer(request):
        if "adapter_model" in request.path:
            s3.upload("nightly", tiny_adapters["b"])
        return S3Front.answer(front, request)

    front.answer = overwrite_then_answer
    assert "SourceChanging" in await refused(s3.upload("nightly", a), secret=front.secret)


async def test_each_refusal_names_its_cause(s3, front, refused, a, subtests):
    uri = s3.upload("runs/checkpoint-9", a)
    secret = s3.secret()
    echo = b"<Code>InvalidAccessKeyId</Code><AWSAccessKeyId>hush-id-admin</AWSAccessKeyId>"
    front.fail("echoes", Answer(403, echo))
    front.fail("far", Answer(301, b"<Code>PermanentRedirect</Code>"))
    for source, changes, cause in [
        (
            "s3://adapters/empty",
            {},
            "SourceNotFound: there are no objects under s3://adapters/empty/",
        ),
        ("s3://adapters/runs", {}, "such as 'checkpoint-9' in it"),
        ("s3://nowhere/a", {}, "SourceNotFound: there is no s3://nowhere/a (404 NoSuchBucket)"),
        (
            "s3://adapters/echoes",
            front.secret,
            "SourceDenied: s3://adapters/echoes answers 403 Inv",
        ),
        ("s3://adapters/far", front.secret, "another region: set AWS_REGION"),
        ("s3://adapters/a/../b", {}, "InvalidSource"),
        ("s3://id:hush@adapters/a", {}, "InvalidSource"),
        (uri, {"AWS_SECRET_ACCESS_KEY": "hush"}, "403 SignatureDoesNotMatch"),
        (uri, {"AWS_SECRET_ACCESS_KEY": ""}, "InvalidSecret: the Secret needs both"),
        (uri, {"AWS_ENDPOINT_URL": "hush:9000"}, "InvalidSecret: AWS_ENDPOINT_URL should be"),
        (uri, {"AWS_ENDPOINT_URL": "http://127.0.0.1:99999"}, "InvalidSecret"),
        (uri, {"AWS_REGION": "x.hush/"}, "InvalidSecret: AWS_REGION"),
    ]:
        with subtests.test(cause):
            assert cause in await refused(source, secret=secret | changes)
    assert "SourceTooLarge" in await refused(uri, secret=secret, max_size=1000)
    assert "has none of AWS_ACCESS_KEY_ID" in await refused(uri, secret={"accessKey": "hush"})


async def test_ambient_credentials_are_lent_only_under_a_prefix_that_names_a_bucket(
    s3, fetch, refused, ambient, a, tmp_path
):
    private = s3.upload("lent", a)
    public = s3.upload("open", a, PUBLIC_BUCKET)
    ambient(AWS_ENDPOINT_URL=s3.url)
    assert await fetch(public) and "SourceDenied" in await refused(private)
    profile = "[nightly]\n" + "".join(f"{k.lower()} = {v}\n" for k, v in keys_of("admin").items())
    (tmp_path / "credentials").write_text(profile)
    ambient(AWS_SHARED_CREDENTIALS_FILE=tmp_path / "credentials", AWS_PROFILE="nightly")
    assert await fetch(private)
    ambient(**keys_of("admin"), AWS_PROFILE="typo")
    assert "ProfileNotFound" in await refused(private)
    ambient(AWS_PROFILE="nightly")
    assert await fetch(private, ("s3://adapters/",)) and await fetch(public, ("s3://",))
    assert "SourceDenied" in await refused(private, ("s3://",))


async def test_nothing_ambient_goes_to_a_tenants_server(refused, ambient, s3):
    own = {"AWS_SESSION_TOKEN": "hush-session", "AWS_ENDPOINT_URL_S3": s3.url}
    ambient(**keys_of("admin"), **own)
    with Site() as theirs:
        for keys in ({}, {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}):
            await refused("s3://adapters/a", secret=keys | {"AWS_ENDPOINT_URL": theirs.url})
    assert len(theirs.requests) == 2 and not any("hush" in str(sent) for sent in theirs.gets())


async def test_a_confined_secret_names_only_a_listed_server(s3, front, fetch, refused, a):
    options = {"uri": s3.upload("listed", a), "prefixes": ("s3://",), "secret": front.secret}
    for listed in (None, (s3.url,)):
        assert "not in sources.s3Endpoints" in await refused(**options, s3_endpoints=listed)
    assert not front.requests
    assert await fetch(**options, s3_endpoints=(front.url + "/",))


async def test_a_private_certificate_authority(authority, s3, fetch, refused, ambient, a, tmp_path):
    uri = s3.upload("tls", a)
    for is_trusted in (False, True):
        with S3Front(s3, authority) as front:
            secret = s3.secret() | {"AWS_ENDPOINT_URL": front.url}
            if is_trusted:
                authority.cert_pem.write_to_path(tmp_path / "ca.pem")
                ambient(SSL_CERT_FILE=tmp_path / "ca.pem")
                assert await fetch(uri, secret=secret)
            else:
                assert "is not trusted" in await refused(uri, secret=secret)
