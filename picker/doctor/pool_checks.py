"""Findings about the pool, or the picker itself."""

from collections.abc import Iterator
from typing import Final

from picker.doctor.facts import PickerFacts
from picker.doctor.findings import Finding

# A healthy watch is renewed every 10 s.
_STALE_POOL_S: Final = 60.0
_BEHIND_S: Final = 5.0
_LOCAL_TOKENIZER: Final = "Give the picker --tokenizer, so that it need not ask the pods."

# Media and other routes are left out: no repair would give those token ids.
FALLBACK_FIXES: Final = {
    "pod_timeout": _LOCAL_TOKENIZER,
    "pod_error": _LOCAL_TOKENIZER,
    "pod_busy": _LOCAL_TOKENIZER,
    "pod_wrong": "Give the picker the model's --tokenizer, or start vLLM with --enable-scale-out.",
    "pod_denied": "Pass the pods' API key as --pod-api-key-file.",
    "unknown_model": "Have clients use a name in the pods' /v1/models.",
    "busy": "Give the picker more CPU, or more replicas.",
    "behind": "Give the picker more CPU, or more replicas.",
    "internal_error": "Report the exception that the picker's log names.",
}
UNKNOWN_POOL: Final = Finding(
    None,
    "stale_pool",
    "The Kubernetes API server is not confirming the pool, so its pods are not known for sure.",
    "The log names the error. Check --kubeconfig, --pool-name, --pool-namespace and the Role.",
)
EMPTY_POOL: Final = Finding(
    None,
    "empty_pool",
    "The pool has no pods.",
    "Check --endpoints-file, or that Ready pods match --pool-name or --endpoint-selector in "
    "--pool-namespace.",
)
ROUTED_BY_LOAD: Final = Finding(
    None,
    "routed_by_load",
    "Load outweighed the short test prompt, so its repeat was not routed to its holder.",
    "Run the doctor again when the pods are less busy.",
)


def check_picker(
    picker: PickerFacts,
    *,
    pods: int,
    events_behind_s: float,
    fallback: str | None,
    drops_lines: bool,
) -> Iterator[Finding]:
    """`fallback` is the commonest cause, if many recent requests got no token ids."""
    if picker.discovery_age_s is not None and picker.discovery_age_s > _STALE_POOL_S:
        yield UNKNOWN_POOL
    elif not pods:
        yield EMPTY_POOL
    if names := ", ".join(picker.unresolved_names):
        yield Finding(
            None,
            "unresolved_name",
            f"The pool's host names do not all resolve, so pods may be missing or gone: {names}.",
            "Check the spelling, and that the service is running. It is tried every 2 s.",
        )
    if events_behind_s > _BEHIND_S:
        yield Finding(
            None,
            "behind_on_events",
            "KV events arrive faster than they are applied, so the index is out of date.",
            "Give the picker a whole core, or split the pool: every replica reads every event.",
        )
    if fallback:
        yield Finding(
            None,
            "token_fallback",
            f"Requests get no token ids ({fallback}), so KV events cannot route them.",
            FALLBACK_FIXES[fallback],
        )
    if picker.config_error:
        yield Finding(
            None,
            "bad_config",
            f"The config was not reloaded, so the old one is in force: {picker.config_error}",
            "Correct the file of --config.",
        )
    if drops_lines:
        yield Finding(
            None,
            "dropped_log_lines",
            "Lines of the decision log are being dropped.",
            "Check that the disk of --decision-log is writable and has room.",
        )
