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
from picker.prompts.tokenizers.probes import build_probes, kinds_of
from picker.prompts.tokenizers.proof import Answer, Proof
from picker.prompts.tokenizers.template import RenderError, RenderLimitError
