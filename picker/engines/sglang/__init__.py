"""SGLang's names and formats: its metrics, its KV events, its /server_info, and its flags."""

from picker.engines.sglang.engine import SGLANG
