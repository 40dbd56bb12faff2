import pytest

from loadgen.pod._chat import write_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, None)
    return folder


@pytest.fixture(scope="module", params=["builtin", "grpcio"])
def transport(request):
    """The flag for each ext-proc transport. Tests without it follow `PICKER_TRANSPORT`."""
    return f"--transport={request.param}"
