"""The pod of `helm test`, run against a server that wants a key and speaks TLS."""

import json
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.real_parts.control_plane import render_chart, run


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}}
        self.send_response(200 if self.headers["authorization"] == "Bearer sk-first" else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "m"}], "usage": usage}).encode())

    do_POST = do_GET


def write_certificate(folder, name, *flags):
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-subj", f"/CN={name}.example.com", *flags),
        *("-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"),
    )


@pytest.mark.parametrize(("served", "said"), [("tls", "Every repeat hit"), ("other", "VERIFY")])
def test_it_sends_the_first_key_and_only_to_the_secrets_certificate(tmp_path, served, said):
    write_certificate(tmp_path, "ca")
    for name in ("tls", "other"):
        write_certificate(tmp_path, name, "-CA", tmp_path / "ca.crt", "-CAkey", tmp_path / "ca.key")
    (tmp_path / "api-keys").write_text("# ours\n\n sk-first tenant=a  # chat\nsk-second\n")
    manifests = render_chart("listen.apiKeysSecret=keys", "listen.tlsSecret=tls")
    (spec,) = [each["spec"] for each in manifests if each["kind"] == "Pod"]
    (container,), (volume,) = spec["containers"], spec["volumes"]
    files = [item["path"] for s in volume["projected"]["sources"] for item in s["secret"]["items"]]
    assert files == ["api-keys", "tls.crt"]
    mount = container["volumeMounts"][0]["mountPath"]
    env = [f"{v['name']}={v['value'].replace(mount, str(tmp_path))}" for v in container["env"]]

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / f"{served}.crt", tmp_path / f"{served}.key")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = (*container["command"][1:-1], f"tcp://127.0.0.1:{server.server_port}")
        done = run("env", "-i", *env, sys.executable, *command, check=False)
        server.shutdown()

    assert said in done.stdout + done.stderr
