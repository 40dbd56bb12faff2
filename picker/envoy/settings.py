"""All that our Envoy's config depends on."""

from pathlib import Path

from msgspec import Struct


class EnvoySettings(Struct, frozen=True, kw_only=True):
    """Each is the setting of `picker serve` with the same name, or is worked out from those."""

    picker_address: tuple[str, int]  # Dialled if no folder is shared with the picker.
    has_priorities: bool
    workers: int
    shadow: bool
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
