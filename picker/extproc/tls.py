"""The ext-proc port's certificate."""

import datetime
import logging
from collections.abc import Callable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import Struct

from picker.errors import InputError

_log = logging.getLogger(__name__)

_PEM = serialization.Encoding.PEM


class Identity(Struct, frozen=True):
    """All in PEM."""

    key: bytes
    chain: bytes
    client_authorities: bytes | None

    def __repr__(self) -> str:
        return "Identity()"  # The key is secret.


class CertificateFiles:
    """`tls.key` and `tls.crt` in the folder; with none, self-signed, as gateways expect.

    A transport asks before each handshake, so rotation needs neither a timer nor a restart.
    """

    def __init__(self, folder: Path | None, client_ca: Path | None = None) -> None:
        self._folder = folder
        self._client_ca = client_ca
        self._own_pair = _self_signed()
        self._check: Callable[[Identity], None] | None = None
        self._complaint: str | None = None
        self._identity = self._load()

    def require(self, check: Callable[[Identity], None]) -> None:
        """From now on, files are bad too if `check` raises `OSError` for them."""
        self._check = check
        self._identity = self._load()

    def current(self) -> Identity:
        try:
            self._identity, self._complaint = self._load(), None
        except InputError as error:
            if str(error) != self._complaint:
                _log.warning("keeping the current certificate: %s", error)
            self._complaint = str(error)
        return self._identity

    def _load(self) -> Identity:
        pair = read_pair(self._folder, "--cert-path") if self._folder else self._own_pair
        identity = Identity(*pair, _read_authorities(self._client_ca) if self._client_ca else None)
        try:
            if self._check:
                self._check(identity)
        except OSError as error:
            cause = getattr(error, "reason", None) or error.strerror
            raise InputError(f"--cert-path: TLS cannot use the certificate: {cause}") from None
        return identity


def _read_authorities(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        x509.load_pem_x509_certificates(content)
    except (OSError, ValueError):
        raise InputError(f"--client-ca-file: {path} is no PEM certificate") from None
    return content


def read_pair(folder: Path, flag: str) -> tuple[bytes, bytes]:
    """The key and the chain, checked against each other."""
    try:
        key, chain = (folder / "tls.key").read_bytes(), (folder / "tls.crt").read_bytes()
        # Checking an RSA key's primes is slow, and this runs for each connection.
        private_key = serialization.load_pem_private_key(
            key, None, unsafe_skip_rsa_key_validation=True
        )
        public_key = private_key.public_key()
        matches = x509.load_pem_x509_certificates(chain)[0].public_key() == public_key
    except OSError as error:
        raise InputError(f"{flag}: cannot read {error.filename}: {error.strerror}") from None
    except (TypeError, ValueError):
        raise InputError(f"{flag}: {folder} needs an unencrypted PEM key and chain") from None
    if not matches:
        raise InputError(f"{flag}: tls.key in {folder} is not the key of tls.crt")
    return key, chain


def _self_signed() -> tuple[bytes, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "picker")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private, certificate.public_bytes(_PEM)
