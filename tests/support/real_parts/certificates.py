"""Certificates made by OpenSSL."""

import subprocess


def certificate(folder, name, signer=None):
    """Returns a folder with tls.crt and tls.key."""
    folder = folder / name
    folder.mkdir()
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-days", "2"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-subj", f"/CN={name}"]
    command += ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    if signer:
        command += ["-CA", signer / "tls.crt", "-CAkey", signer / "tls.key"]
        command += ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run(command, check=True, capture_output=True)
    return folder
