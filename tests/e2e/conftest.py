import pytest


@pytest.fixture(scope="module", params=["builtin", "grpcio"])
def transport(request):
    """The flag for each ext-proc transport. Tests without it follow `PICKER_TRANSPORT`."""
    return f"--transport={request.param}"
