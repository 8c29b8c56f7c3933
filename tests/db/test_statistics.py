import numpy as np
from sqlalchemy import text
from support.sites import Deployment
from support.spaces import add_points, create_empty_space

from kinspace.scheduler.backfill import StatisticsRefresher


def test_locked_table_is_analysed_once_after_unlock(servers, tmp_path):
    deployment = Deployment(tmp_path, **servers.create_environment("statistics"))
    deployment.run_cli_json("migrate")
    with deployment.open_context() as context:
        database, statistics = context.database, StatisticsRefresher(context.database)

        def refresh_and_count_analyses():
            statistics.refresh()
            query = text("SELECT analyze_count FROM pg_stat_user_tables WHERE relname = 'placements'")
            with database.begin_read() as session:
                return session.scalar(query)

        create_empty_space(database, "large", 2)
        add_points(database, "large", {str(n): np.array([n, 0], "f4") for n in range(1100)})
        with database.engine.begin() as connection:
            # An index build and autovacuum take this lock.
            connection.execute(text("LOCK placements IN SHARE UPDATE EXCLUSIVE MODE"))
            assert refresh_and_count_analyses() == 0
        assert [refresh_and_count_analyses(), refresh_and_count_analyses()] == [1, 1]
