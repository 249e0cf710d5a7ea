"""Decides what the installation's CA and certificate should be. It does no I/O.

Kubelets update a mounted Secret minutes apart, so a new CA comes in three steps: pods trust it,
then they serve a certificate that it has signed, and then they stop trusting the old one.
"""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from lorakeet_core.transport.tls import AUTHORITIES, CERTIFICATE, KEY

AUTHORITY_LIFETIME = timedelta(days=3650)
AUTHORITY_RENEWAL = timedelta(days=365)
"""A CA is replaced when it has this long left."""
LIFETIME = timedelta(days=90)
RENEWAL = timedelta(days=60)
"""A certificate is renewed when it has this long left, which is how long pods need no operator."""
STEP = timedelta(minutes=10)
CLOCK_SKEW = timedelta(hours=1)
# The certificate's Secret has the time of its last change under this key.
CHANGED_AT = "changed-at"

_PEM = serialization.Encoding.PEM
_UNREADABLE = (KeyError, TypeError, ValueError, UnsupportedAlgorithm)

Entries = Mapping[str, bytes]


class _Pair(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    def entries(self) -> dict[str, bytes]:
        form = serialization.PrivateFormat.PKCS8
        key = self.key.private_bytes(_PEM, form, serialization.NoEncryption())
        return {CERTIFICATE: self.certificate.public_bytes(_PEM), KEY: key}


def next_authority(entries: Entries, now: datetime) -> Entries:
    """Return the entries that the CA's Secret should have."""
    held = _read(entries)
    if held and held.certificate.not_valid_after_utc - now > AUTHORITY_RENEWAL:
        return entries
    return _issue(None, "", now).entries()


def next_certificate(entries: Entries, authority: Entries, name: str, now: datetime) -> Entries:
    """Return the entries that the pods' Secret should have next, given those of the CA's."""
    signer = _read(authority)
    assert signer
    newest = signer.certificate
    held = _read(entries)
    trusted = []
    with suppress(*_UNREADABLE):
        trusted = x509.load_pem_x509_certificates(entries[AUTHORITIES])

    def changed(pair: _Pair, authorities: list[x509.Certificate]) -> Entries:
        bundle = b"".join(each.public_bytes(_PEM) for each in authorities)
        return pair.entries() | {AUTHORITIES: bundle, CHANGED_AT: now.isoformat().encode()}

    if held is None or not _is_usable(held.certificate, trusted, name, now):
        # Pods have refused such a certificate, and may still serve one from a former CA.
        others = [each for each in trusted if each != newest]
        return changed(_issue(signer, name, now), [*others, newest])
    if newest not in trusted:
        return changed(held, [*trusted, newest])
    if not _has_settled(entries, now):
        return entries
    is_due = held.certificate.not_valid_after_utc - now <= RENEWAL
    if is_due or not _is_issued_by(held.certificate, newest):
        return changed(_issue(signer, name, now), trusted)
    return entries if trusted == [newest] else changed(held, [newest])


def _has_settled(entries: Entries, now: datetime) -> bool:
    with suppress(*_UNREADABLE):
        # A time far in the future came from a wrong clock, and must not hold up renewal.
        return abs(now - datetime.fromisoformat(entries[CHANGED_AT].decode())) >= STEP
    return True


def _read(entries: Entries) -> _Pair | None:
    with suppress(*_UNREADABLE):
        certificate = x509.load_pem_x509_certificate(entries[CERTIFICATE])
        key = serialization.load_pem_private_key(entries[KEY], None)
        is_pair = key.public_key() == certificate.public_key()
        if is_pair and isinstance(key, ec.EllipticCurvePrivateKey):
            return _Pair(certificate, key)
    return None


def _is_usable(
    certificate: x509.Certificate, trusted: list[x509.Certificate], name: str, now: datetime
) -> bool:
    names = _names(name)
    return (
        certificate.not_valid_before_utc <= now < certificate.not_valid_after_utc
        and any(extension.value == names for extension in certificate.extensions)
        and any(_is_issued_by(certificate, authority) for authority in trusted)
    )


def _is_issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    with suppress(InvalidSignature, *_UNREADABLE):
        certificate.verify_directly_issued_by(authority)
        return True
    return False


def _names(name: str) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName([x509.DNSName(name)])


def _issue(signer: _Pair | None, name: str, now: datetime) -> _Pair:
    """Make a certificate for `name`, or with no signer a CA."""
    is_ca = signer is None
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    # Two CAs are trusted at once, so each has a name of its own.
    title = f"Lorakeet CA {serial % 16**8:08x}" if is_ca else "Lorakeet"
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
    signing_key = signer.key if signer else key
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key())
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(signer.certificate.subject if signer else subject)
        .public_key(key.public_key())
        .serial_number(serial)
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + (AUTHORITY_LIFETIME if is_ca else LIFETIME))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuer_id, critical=False)
    )
    if not is_ca:
        purpose = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        builder = builder.add_extension(_names(name), critical=False)
        builder = builder.add_extension(purpose, critical=False)
    return _Pair(builder.sign(signing_key, hashes.SHA256()), key)
