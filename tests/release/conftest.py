import pytest


@pytest.fixture
def cluster_settings(servers, collection):
    """The environment variables of an empty installation on the test servers."""
    return servers.create_environment(f"release-{collection}")
