"""Run by vLLM's Python: writes a stand-in for gpt-oss into the folder that is its argument.

The vocabulary is gpt-oss's, from the Harmony library that vLLM installs. The model is a tiny Llama
with no weights, which vLLM takes for gpt-oss when given `--hf-overrides`.
"""

import base64
import json
import os
import sys
from pathlib import Path

from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from transformers.convert_slow_tokenizer import TikTokenConverter

ORDINARY_TOKENS, ALL_TOKENS = 199_998, 200_019
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    rf"{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Like the published template, it gives /tokenize ids that a real chat does not use.
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 4096,
    "vocab_size": ALL_TOKENS,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    harmony = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    tokens = [bytes(harmony._inner.decode_bytes([id_])) for id_ in range(ALL_TOKENS)]
    ranks = folder / "ranks"
    lines = (b"%b %d\n" % (base64.b64encode(tokens[id_]), id_) for id_ in range(ORDINARY_TOKENS))
    ranks.write_bytes(b"".join(lines))
    tokenizer = TikTokenConverter(str(ranks), WORDS, extra_special_tokens=[]).converted()
    tokenizer.add_special_tokens([token.decode() for token in tokens[ORDINARY_TOKENS:]])
    tokenizer.save(str(folder / "tokenizer.json"))
    ranks.unlink()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|return|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "config.json").write_text(json.dumps(CONFIG))
