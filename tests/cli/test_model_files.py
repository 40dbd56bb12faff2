import json

import pytest
from huggingface_hub import constants

from picker.cli.analysis.model_files import size_model
from picker.errors import InputError
from tests.support.model_configs import DENSE, LAYER

FP8 = {"producer": {"name": "modelopt"}, "quantization": {"kv_cache_quant_algo": "FP8"}}


@pytest.fixture
def checkpoint(monkeypatch, tmp_path):
    """The folder of `owner/model` in the hub's local cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--owner--model", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(DENSE))
    return folder


def test_a_file_a_folder_and_a_hub_name_give_one_size(checkpoint):
    def sizes():
        names = (checkpoint / "config.json", checkpoint, "owner/model")
        return {size_model(str(name), 1, None).bytes_per_token for name in names}

    assert sizes() == {4 * LAYER}
    (checkpoint / "hf_quant_config.json").write_text(json.dumps(FP8))
    assert sizes() == {2 * LAYER}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("owner/other", "HF_HUB_OFFLINE"), ("models/typo.json", "No such file"), (".", "config.json")],
)
def test_a_model_that_is_not_there(checkpoint, name, cause):
    with pytest.raises(InputError, match=cause):
        size_model(name, 1, None)
