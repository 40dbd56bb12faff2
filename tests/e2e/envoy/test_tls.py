"""Certificates on the ext-proc port and on pods."""

import ssl

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from picker.envoy.config import render_envoy_config
from picker.server.settings import Settings
from tests.support.background import MirrorPod, in_background
from tests.support.envoy import running_envoy
from tests.support.http import send
from tests.support.picker_process import PickerProcess, free_ports
from tests.support.real_parts.certificates import certificate
from tests.support.waiting import wait_until


def healthy(picker, authority, identity=None):
    pair = [(identity / name).read_bytes() for name in ("tls.key", "tls.crt")] if identity else []
    credentials = grpc.ssl_channel_credentials((authority / "tls.crt").read_bytes(), *pair)
    options = [
        ("grpc.ssl_target_name_override", "localhost"),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    with grpc.secure_channel(f"127.0.0.1:{picker.grpc_port}", credentials, options) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
        except grpc.RpcError:
            return False
    return answer.status == answer.SERVING


def own_envoy_config(picker, identity):
    config = yaml.safe_load(
        render_envoy_config(Settings(grpc_port=picker.grpc_port).for_envoy(), ("::1", 1))
    )
    socket = config["static_resources"]["clusters"][0]["transport_socket"]["typed_config"]
    files = {"certificate_chain": "tls.crt", "private_key": "tls.key"}
    socket["common_tls_context"]["tls_certificates"] = [
        {field: {"filename": str(identity / name)} for field, name in files.items()}
    ]
    return config


def test_certificates_rotate_under_load_and_unknown_clients_are_refused(tmp_path, transport):
    old_ca, new_ca = certificate(tmp_path, "old-ca"), certificate(tmp_path, "new-ca")
    served, renewed = certificate(tmp_path, "a", old_ca), certificate(tmp_path, "b", new_ca)
    client, stranger = certificate(tmp_path, "c", old_ca), certificate(tmp_path, "d", new_ca)
    pod = MirrorPod()
    flags = [transport, "--cert-path", served, "--client-ca-file", old_ca / "tls.crt"]
    flags += ["--kv-events-port", free_ports(1)[0]]
    with (
        in_background(pod),
        PickerProcess(tmp_path, "--endpoints", pod.endpoint, *flags, listen=False) as picker,
        running_envoy(own_envoy_config(picker, client)) as port,
    ):
        stream = send(port, "/v1/completions", b"{}", {"x-behave": "stream"})
        assert healthy(picker, old_ca, client)
        assert not healthy(picker, old_ca, stranger)
        assert not healthy(picker, old_ca)

        (served / "tls.key").write_bytes((renewed / "tls.key").read_bytes())
        assert healthy(picker, old_ca, client)
        assert "is not the key of tls.crt" in picker.output()

        (served / "tls.crt").write_bytes((renewed / "tls.crt").read_bytes())
        assert healthy(picker, new_ca, client)
        assert not healthy(picker, old_ca, client)
        pod.release.set()
        assert stream.read().endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(
    ("trusted", "status", "said"),
    [
        ("ca", 200, "/metrics answered 404"),
        ("other", 503, "its TLS certificate is not from the CA of --pod-ca-file"),
        (None, 503, "if it speaks HTTPS, give --pod-ca-file"),
    ],
)
def test_pods_can_speak_https(tmp_path, trusted, status, said):
    identity = certificate(tmp_path, "pod", certificate(tmp_path, "ca"))
    certificate(tmp_path, "other")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(identity / "tls.crt", identity / "tls.key")
    pod = MirrorPod(context)
    flags = ["--pod-ca-file", tmp_path / trusted / "tls.crt"] if trusted else []
    flags += ["--kv-events-port", free_ports(1)[0]]
    with in_background(pod), PickerProcess(tmp_path, "--endpoints", pod.endpoint, *flags) as picker:
        assert send(picker.port, "/v1/completions", b"{}").status == status
        wait_until(lambda: said in picker.output())
