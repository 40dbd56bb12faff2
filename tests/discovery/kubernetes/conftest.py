import pytest

from tests.support.real_parts.control_plane import POOL_GROUP, ControlPlane, bare_crd


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.install_crds([bare_crd(POOL_GROUP, "v1", "InferencePool", "inferencepools")])
        yield plane
