"""Mutual TLS from the shared secret alone.

Every replica derives the same certificate authority from the secret, trusts no other, and has it
sign a key of the replica's own. OpenSSL then does the authentication, encryption and replay checks.
"""

import contextlib
import datetime
import os
import ssl
import tempfile
from collections.abc import Iterator
from hashlib import blake2b

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_AUTHORITY = x509.Name.from_rfc4514_string("CN=picker replicas")
_REPLICA = x509.Name.from_rfc4514_string("CN=picker replica")
# So that a wrong clock parts no replicas.
_VALID_FROM = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_VALID_TO = datetime.datetime(9999, 1, 1, tzinfo=datetime.UTC)


def tls_contexts(secret: bytes) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """For dialling, and for being dialled."""
    seed = blake2b(secret, digest_size=32, person=b"picker replicas").digest()
    signer, own = Ed25519PrivateKey.from_private_bytes(seed), Ed25519PrivateKey.generate()
    authority = _certificate(_AUTHORITY, signer, signer).decode()
    key = own.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client.check_hostname = False
    server.num_tickets = 0
    with _as_file(_certificate(_REPLICA, own, signer) + key) as path:
        for context in (client, server):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=authority)
            context.load_cert_chain(path)
    return client, server


def _certificate(subject: x509.Name, key: Ed25519PrivateKey, signer: Ed25519PrivateKey) -> bytes:
    serial = x509.random_serial_number()
    return (
        x509.CertificateBuilder(
            _AUTHORITY, subject, key.public_key(), serial, _VALID_FROM, _VALID_TO
        )
        .add_extension(x509.BasicConstraints(ca=key is signer, path_length=None), critical=True)
        .sign(signer, None)
        .public_bytes(Encoding.PEM)
    )


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads a key only from a path, and a pod may have no folder to write in."""
    with contextlib.ExitStack() as stack:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("picker")
            path = f"/proc/self/fd/{descriptor}"
        else:
            descriptor, path = tempfile.mkstemp()
            stack.callback(os.unlink, path)
        stack.callback(os.close, descriptor)
        os.write(descriptor, content)
        yield path
