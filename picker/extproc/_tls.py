"""The ext-proc port's certificate."""

import datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from picker._errors import InputError

_PEM = serialization.Encoding.PEM


def server_credentials(folder: Path | None) -> grpc.ServerCredentials:
    """From `tls.key` and `tls.crt` in the folder; with none, self-signed, as gateways expect."""
    return grpc.ssl_server_credentials([_read_pair(folder) if folder else _self_signed()])


def _read_pair(folder: Path) -> tuple[bytes, bytes]:
    try:
        key, chain = (folder / "tls.key").read_bytes(), (folder / "tls.crt").read_bytes()
        public_key = serialization.load_pem_private_key(key, None).public_key()
        matches = x509.load_pem_x509_certificates(chain)[0].public_key() == public_key
    except OSError as error:
        raise InputError(f"--cert-path: cannot read {error.filename}: {error.strerror}") from None
    except (TypeError, ValueError):
        raise InputError(f"--cert-path: {folder} needs an unencrypted PEM key and chain") from None
    if not matches:
        raise InputError(f"--cert-path: tls.key in {folder} is not the key of tls.crt")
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
