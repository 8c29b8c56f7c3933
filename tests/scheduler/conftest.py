import pytest
from support.schedulers import IdleRuntime, ManualScheduler
from support.sites import Deployment

from kinspace.db.schema import upgrade_schema
from kinspace.service.context import AppContext


@pytest.fixture(params=["embedded", pytest.param("cluster", marks=pytest.mark.servers)])
def scheduler(request, tmp_path, collection, monkeypatch):
    """A `ManualScheduler` on an empty deployment: SQLite and a directory, or Postgres and MinIO."""
    variables = {"KINSPACE_RETRAIN_SECONDS": "0"}
    if request.param == "cluster":
        variables |= request.getfixturevalue("servers").create_environment(f"manual{collection}")
    deployment = Deployment(tmp_path / "site", **variables)
    monkeypatch.setattr(AppContext, "runtime", IdleRuntime())
    with deployment.open_context() as context:
        upgrade_schema(context.database)
        yield ManualScheduler(deployment, context)
