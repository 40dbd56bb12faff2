"""Copies the replicas' secret from their Secret to a file. The first replica fills the Secret.

Arguments: the Secret's API path, the service account's folder, a file with an earlier secret to
carry over (it may be missing), and the file to write.
"""

import base64
import json
import os
import secrets
import ssl
import sys
import urllib.error
import urllib.request
from pathlib import Path

ATTEMPTS = 5


def call(path, account, patch=None):
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    request = urllib.request.Request(
        f"https://[{host}]:{port}{path}" if ":" in host else f"https://{host}:{port}{path}",
        patch and json.dumps(patch).encode(),
        {
            "authorization": "Bearer " + (account / "token").read_text().strip(),
            "content-type": "application/merge-patch+json",
        },
        method="PATCH" if patch else "GET",
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(account / "ca.crt")
    with urllib.request.urlopen(request, timeout=30, context=context) as response:
        return json.load(response)


def shared_secret(path, account, earlier):
    for _ in range(ATTEMPTS):
        stored = call(path, account)
        if encoded := stored.get("data", {}).get("secret"):
            return base64.b64decode(encoded)
        secret = earlier.read_bytes() if earlier.exists() else secrets.token_hex(32).encode()
        patch = {
            # Of replicas that start together, this lets one win. The others get 409.
            "metadata": {"resourceVersion": stored["metadata"]["resourceVersion"]},
            "data": {"secret": base64.b64encode(secret).decode()},
            "immutable": True,
        }
        try:
            call(path, account, patch)
            return secret
        except urllib.error.HTTPError as error:
            if error.code != 409:
                raise
    sys.exit(f"cannot fill {path}: something else keeps changing it")


if __name__ == "__main__":
    path, account, earlier, output = sys.argv[1], *map(Path, sys.argv[2:])
    try:
        output.write_bytes(shared_secret(path, account, earlier))
    except OSError as error:
        sys.exit(f"cannot get the secret from {path}: {error}")
