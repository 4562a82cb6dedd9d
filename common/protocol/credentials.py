"""The syncer's certificate and tokens. They are made at its first start, and kept."""

import dataclasses
import datetime
import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from skerry.common import documents
from skerry.common.errors import SkerryError
from .join import Join

_SERVER_NAME = "skerry-syncer"
_PEM = serialization.Encoding.PEM
_PLAIN_KEY = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()


@dataclass(frozen=True)
class OwnCertificate:
    """A user's PEM files. Without `authority`, learners trust the certificate itself."""

    certificate: Path
    key: Path
    authority: Path | None = None


@dataclass(frozen=True, repr=False)
class Credentials:
    chain: str
    key: str
    root: str
    server_name: str
    token: str = field(default_factory=secrets.token_urlsafe)
    admin_token: str = field(default_factory=secrets.token_urlsafe)
    earlier_admin_digests: tuple[str, ...] = ()
    """Of the admin tokens that the run had before it was restored. They stay valid."""
    format: int = 1

    def is_admin(self, token: str) -> bool:
        known = _digest(self.admin_token), *self.earlier_admin_digests
        return any(hmac.compare_digest(_digest(token), digest) for digest in known)

    def for_mirror(self) -> bytes:
        """A cloud may let its learners read every bucket, so the admin token is not in this."""
        digests = *self.earlier_admin_digests, _digest(self.admin_token)
        kept = dataclasses.replace(self, earlier_admin_digests=digests)
        return documents.dump(kept, without={"admin_token"})

    def join(self, address: str, admin: bool = False) -> Join:
        return Join(address, self.root, self.server_name, self.admin_token if admin else self.token)

    def write(self, path: Path) -> None:
        documents.replace_file(path, documents.dump(self, indent=2), mode=0o600)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def obtain(path: Path, own: OwnCertificate | None) -> Credentials:
    """The stored credentials or new ones, with the user's certificate if there is one."""
    stored = documents.parse(Credentials, path.read_bytes(), path) if path.exists() else None
    if own is None:
        return stored or _self_signed()
    given = _from_files(own)
    if stored is None:
        return given
    return dataclasses.replace(
        given,
        token=stored.token,
        admin_token=stored.admin_token,
        earlier_admin_digests=stored.earlier_admin_digests,
    )


def _self_signed() -> Credentials:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _SERVER_NAME)])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=7))  # A learner's clock may be behind.
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(_SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = certificate.public_bytes(_PEM).decode()
    private = key.private_bytes(_PEM, *_PLAIN_KEY)
    return Credentials(pem, private.decode(), pem, _SERVER_NAME)


def _from_files(own: OwnCertificate) -> Credentials:
    chain = _certificates(own.certificate)
    try:
        key = serialization.load_pem_private_key(_read(own.key), password=None)
    except (ValueError, TypeError):
        raise SkerryError(f"{own.key} is not a PEM private key without a password.") from None
    if key.public_key() != chain[0].public_key():
        raise SkerryError(
            f"{own.key} is not the key of the first certificate in {own.certificate}."
        )
    if chain[0].not_valid_after_utc < datetime.datetime.now(datetime.UTC):
        raise SkerryError(f"{own.certificate} expired on {chain[0].not_valid_after_utc:%Y-%m-%d}.")
    # Certificates are written out again, so that a key in the same file stays out of join.json.
    root = _certificates(own.authority) if own.authority else chain[:1]
    private = key.private_bytes(_PEM, *_PLAIN_KEY)
    return Credentials(_pem(chain), private.decode(), _pem(root), _name_in(chain[0], own))


def _name_in(certificate: x509.Certificate, own: OwnCertificate) -> str:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        found = [
            *names.get_values_for_type(x509.DNSName),
            *names.get_values_for_type(x509.IPAddress),
        ]
    except x509.ExtensionNotFound:
        found = []
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    candidates = [str(name) for name in found] or [str(name.value) for name in common]
    if not candidates:
        raise SkerryError(f"{own.certificate} names no host.")
    return candidates[0].replace("*", "syncer")


def _pem(certificates: list[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(_PEM).decode() for certificate in certificates)


def _certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(path))
    except ValueError:
        raise SkerryError(f"{path} holds no PEM certificate.") from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SkerryError(f"Cannot read {path}: {error.strerror}.") from None
