"""The entries of TLS Secrets, as the operator issues them."""

from datetime import UTC, datetime, timedelta

from lorakeet_core.transport.tls import Tls
from lorakeet_operator.kube.certificates import next_authority, next_certificate

NAME = "pods.test"


def days_from_now(days):
    return datetime.now(UTC) + timedelta(days=days)


AUTHORITY = next_authority({}, days_from_now(-200))


def issued(name=NAME, days_old=0, authority=AUTHORITY):
    return dict(next_certificate({}, authority, name, days_from_now(-days_old)))


def foreign():
    return issued(authority=next_authority({}, days_from_now(0)))


def loaded(files, name=NAME):
    tls = Tls("the test's Secret", name)
    assert tls.load(files), tls.problem
    return tls
