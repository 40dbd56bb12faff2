"""Sends a new prompt to URL, repeats it, and fails unless every repeat hits the cache.

Usage: [API_KEY=KEY] python3 prove_cache_hit.py URL [--shadow]

With --shadow another balancer chooses the pods, so misses are counted and are no failure.

API_KEYS_FILE names a file of clients' keys, whose first is used in place of API_KEY.
SERVER_CERT_FILE names the server's own certificate, which is then trusted under any host name.
"""

import json
import os
import secrets
import ssl
import sys
import urllib.error
import urllib.request

REPEATS = 5


def api_key():
    if path := os.environ.get("API_KEYS_FILE"):
        with open(path, encoding="utf-8-sig") as file:
            first_words = [line.split()[0] for line in file if line.strip()]
        return next((word for word in first_words if not word.startswith("#")), "")
    return os.environ.get("API_KEY", "").strip()


def tls_context():
    if not (path := os.environ.get("SERVER_CERT_FILE")):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(path)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Its issuer is not at hand.
    context.check_hostname = False
    return context


def call(url, body=None):
    headers = {"content-type": "application/json"}
    if key := api_key():
        headers["authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=120, context=tls_context()) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read(500).decode(errors='replace')}")
    except OSError as error:
        sys.exit(f"cannot reach {url}: {error}")


def main(url, is_shadow):
    model = call(f"{url}/v1/models")["data"][0]["id"]
    prompt = f"{secrets.token_hex(8)}: " + "the same words go to the same pod, " * 120
    misses = 0
    for attempt in range(1 + REPEATS):
        body = {"model": model, "prompt": prompt, "max_tokens": 1}
        usage = call(f"{url}/v1/completions", body)["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        print(f"request {attempt + 1}: {cached or 0} of {usage['prompt_tokens']} tokens cached")
        misses += attempt > 0 and (cached or 0) < usage["prompt_tokens"] / 2
    if is_shadow:
        print(f"All were served. With the picker only watching, {misses} of {REPEATS} missed.")
        return
    if misses == REPEATS:
        sys.exit("No hit was reported. Does vLLM run with --enable-prompt-tokens-details?")
    if misses:
        sys.exit(f"{misses} of {REPEATS} repeats missed the cache.")
    print("Every repeat hit the cache.")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--shadow"]):
        sys.exit(__doc__)
    # Kubernetes gives a Service's address as tcp://host:port.
    scheme = "https://" if os.environ.get("SERVER_CERT_FILE") else "http://"
    url = sys.argv[1].replace("tcp://", scheme).rstrip("/").removesuffix("/v1")
    main(url, is_shadow=len(sys.argv) == 3)
