import pytest

from tests.support.services import services_in


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """The services behind gRPC servers, for tests too dear to run on both implementations."""
    with services_in(tmp_path_factory.mktemp("store"), over_grpc=True) as services:
        yield services
