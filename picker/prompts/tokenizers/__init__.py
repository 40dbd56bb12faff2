"""The three sources of a prompt's tokens: our tokenizer (local.py), a pod's (pod.py), or text.py.

loader.py fetches a model's files. prober.py gets a pod's ids for the probes, probes.py checks ours
against them, and model.py keeps the result for each model.
"""

from picker.prompts.tokenizers.files import (
    TokenizerFiles,
    hub_names,
    names_a_folder,
    read_folder,
    read_hub,
)
from picker.prompts.tokenizers.loader import TokenizerLoader
from picker.prompts.tokenizers.local import LocalTokenizer, build_tokenizers, check_files
from picker.prompts.tokenizers.model import Model
from picker.prompts.tokenizers.pod import PodError, PodTokenizer, RefusedError
from picker.prompts.tokenizers.probes import Answer, Proof, kinds_of
from picker.prompts.tokenizers.sandbox import RenderError, RenderLimitError
from picker.prompts.tokenizers.text import read_as_text
