"""All that our Envoy's config depends on."""

from pathlib import Path

from msgspec import Struct

from picker.discovery import parse_endpoints
from picker.errors import InputError


class EnvoySettings(Struct, frozen=True, kw_only=True):
    """Each is the setting of `picker serve` with the same name, or is worked out from those."""

    picker_address: tuple[str, int]  # Dialled if no folder is shared with the picker.
    has_priorities: bool
    workers: int
    shadow: bool
    shadow_upstream: str | None
    secure_serving: bool
    client_ca_file: Path | None
    listen_cert_path: Path | None
    api_keys_file: Path | None
    pod_api_key_file: Path | None
    pod_tls: bool
    pod_ca_file: Path | None
    isolate_tenants: bool
    tenant_header: str | None
    trust_client_headers: bool
    debug_headers: bool
    max_body_mb: int
    envoy_memory_mb: int

    @property
    def watched_balancer(self) -> str | None:
        """The `host:port` that takes every request, if shadow mode has been given one."""
        if not (self.shadow and self.shadow_upstream):
            return None
        try:
            (balancer,) = parse_endpoints(self.shadow_upstream)
        except (InputError, ValueError):
            raise InputError(
                f"--shadow-upstream {self.shadow_upstream[:80]!r} is not one host:port, "
                "such as vllm:8000"
            ) from None
        return balancer
