"""The site's own certificate authority, and the certificates that it signs."""

import ipaddress
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from hpcpower.app.setup.plan import Plan, read_text
from hpcpower.domain.errors import InputError

AUTHORITY_LIFE = timedelta(days=20 * 365)
LIFE = timedelta(days=5 * 365)
RENEW_WITHIN = timedelta(days=60)
AUTHORITY_NAME = "hpcpower authority"


class TlsFiles(NamedTuple):
    """In the folder of the configuration file."""

    ca: Path
    ca_key: Path
    server: Path
    server_key: Path


class _Signed(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey


def tls_files(folder: Path) -> TlsFiles:
    return TlsFiles(folder / "ca.pem", folder / "tls/ca.key", folder / "tls/server.pem", folder / "tls/server.key")


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(_pem(path))
    except ValueError as error:
        raise InputError(f"{path} is not a PEM certificate") from error


def plan_server(plan: Plan, files: TlsFiles, hosts: Collection[str]) -> bool:
    """Makes what is missing, and renews the daemon's certificate when due. Says whether that changes."""
    names = set(map(_alternative_name, hosts))
    if files.ca.exists() and files.server.exists() and files.server_key.exists():
        old = read_certificate(files.server)
        had = set(old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
        if names <= had and old.not_valid_after_utc - datetime.now(UTC) > RENEW_WITHIN:
            return False
        names |= had
    if files.ca.exists():
        authority = _authority(files)
    else:
        authority = _sign(AUTHORITY_NAME, None, x509.BasicConstraints(ca=True, path_length=0))
        _plan_pair(plan, "a certificate authority", authority, files.ca, files.ca_key)
    alternatives = x509.SubjectAlternativeName(sorted(names, key=lambda name: str(name.value)))
    server = _sign("hpcpowerd", authority, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), alternatives)
    listed = ", ".join(str(name.value) for name in alternatives)
    _plan_pair(plan, f"the daemon's certificate, for {listed}", server, files.server, files.server_key)
    return True


def plan_client(plan: Plan, files: TlsFiles, common_name: str, stem: Path) -> None:
    """Good for a client alone, so that a node cannot pose as the daemon."""
    signed = _sign(common_name, _authority(files), x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))
    _plan_pair(plan, f"a certificate for {common_name}", signed, Path(f"{stem}.pem"), Path(f"{stem}.key"))


def _plan_pair(plan: Plan, what: str, signed: _Signed, certificate: Path, key: Path) -> None:
    pem = serialization.Encoding.PEM
    secret = signed.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    plan.edit(f"Make {what}", certificate, signed.certificate.public_bytes(pem).decode(), shown=False)
    plan.edit("Save its key", key, secret.decode(), 0o600, shown=False)


def _pem(path: Path) -> bytes:
    if (text := read_text(path)) is None:
        raise InputError(f"{path} is missing; `hpcpowerctl setup slurm --listen` makes it on the first controller")
    return text.encode(errors="replace")


def _authority(files: TlsFiles) -> _Signed:
    certificate = read_certificate(files.ca)
    try:
        key = serialization.load_pem_private_key(_pem(files.ca_key), None)
    except (ValueError, TypeError) as error:
        raise InputError(f"{files.ca_key} is not an unencrypted PEM key") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
        raise InputError(f"{files.ca_key} is not the key that setup made for {files.ca}")
    return _Signed(certificate, key)


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _sign(name: str, authority: _Signed | None, purpose: x509.ExtensionType, *more: x509.ExtensionType) -> _Signed:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer, signer = (authority.certificate.subject, authority.key) if authority else (subject, key)
    # Valid from yesterday, for nodes whose clocks are behind.
    period = (now - timedelta(days=1), now + (LIFE if authority else AUTHORITY_LIFE))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *period)
    builder = builder.add_extension(purpose, critical=True)
    for extension in more:
        builder = builder.add_extension(extension, critical=False)
    return _Signed(builder.sign(signer, hashes.SHA256()), key)
