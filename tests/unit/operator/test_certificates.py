"""The operator's CA and certificate through the years, as pods that lag behind would see them."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from lorakeet_operator.kube.certificates import STEP, next_authority, next_certificate

NAME = "pods.test"
START = datetime(2030, 1, 1, tzinfo=UTC)
KUBELET_LAG = timedelta(minutes=3)


def accepts(caller, callee, now, name=NAME):
    store = Store(x509.load_pem_x509_certificates(caller["ca.crt"]))
    verifier = PolicyBuilder().store(store).time(now).build_server_verifier(x509.DNSName(name))
    try:
        return bool(verifier.verify(x509.load_pem_x509_certificate(callee["tls.crt"]), []))
    except VerificationError:
        return False


def test_pods_that_lag_accept_each_other_and_have_two_months_left_as_a_ca_ages():
    now = START
    authority = next_authority({}, START - timedelta(days=8 * 365))
    entries = {}
    versions = []
    while now < START + timedelta(days=500):
        authority = next_authority(authority, now)
        former = entries
        entries = next_certificate(former, authority, NAME, now)
        if entries != former:
            versions.append((now, entries))
        assert authority["tls.key"] not in b"".join(entries.values())
        assert accepts(entries, entries, now + timedelta(days=59, hours=23))
        now += timedelta(minutes=1) if now - versions[-1][0] <= STEP else timedelta(days=5)
    for (before, old), (at, new) in itertools.pairwise(versions):
        assert at - before > KUBELET_LAG, "no pod is two versions behind"
        assert accepts(old, new, at - KUBELET_LAG) and accepts(new, old, at + KUBELET_LAG)
    first = versions[0][1]
    assert first["ca.crt"] not in entries["ca.crt"] and entries["ca.crt"].count(b"BEGIN") == 1


@pytest.mark.parametrize(
    "damage",
    [{"tls.key": b"junk"}, {"tls.crt": b"junk"}, {"ca.crt": b"junk"}, "expired", "renamed"],
)
def test_a_certificate_that_pods_would_refuse_is_replaced_at_once(damage):
    authority = next_authority({}, START)
    entries = next_certificate({}, authority, "old.test" if damage == "renamed" else NAME, START)
    now = START + timedelta(days=91 if damage == "expired" else 0)
    damaged = entries | damage if isinstance(damage, dict) else entries
    mended = next_certificate(damaged, authority, NAME, now)
    assert accepts(entries, mended, now) and accepts(mended, mended, now)
    assert mended["tls.key"] != entries["tls.key"]


def test_a_key_of_another_ca_is_not_signed_with():
    mixed = next_authority({}, START) | {"tls.key": next_authority({}, START)["tls.key"]}
    entries = next_certificate({}, next_authority(mixed, START), NAME, START)
    assert accepts(entries, entries, START)
