"""A scheduler and worker that a test runs step by step in its own process, to reproduce race conditions."""

from contextlib import suppress

from sqlalchemy import select, update

from kinspace.core.errors import KinspaceError
from kinspace.db.jobs import mark_jobs_sent
from kinspace.db.tables import Fault, Job, QueueName
from kinspace.scheduler.backfill import advance_backfills
from kinspace.scheduler.training import advance_trainings
from kinspace.worker.runner import run_job

COLOUR_RECIPE = 'folds = 3\n[[features]]\nkind = "colour"\n[[learners]]\nkind = "block-ridge"\n'
TEXTURE_RECIPE = COLOUR_RECIPE.replace("colour", "texture")


class IdleRuntime:
    """Replaces `AppContext.runtime`, so that only `ManualScheduler` runs jobs."""

    def has_external_worker(self):
        return True

    def wake(self):
        pass

    ensure_running = wake


class ManualScheduler:
    def __init__(self, deployment, context):
        self.deployment, self.context = deployment, context

    def send_jobs(self):
        with self.context.database.begin_write() as session:
            return [job_id for queue in QueueName for job_id, _ in mark_jobs_sent(session, queue, 1000)]

    def run_jobs(self):
        """Run every job that is due. Return True if there was one."""
        job_ids = self.send_jobs()
        for job_id in job_ids:
            with suppress(KinspaceError):
                run_job(self.context, job_id)
        return bool(job_ids)

    def run_until_idle(self):
        while self.run_jobs() | advance_trainings(self.context) | advance_backfills(self.context):
            pass

    def train(self, client, recipe=COLOUR_RECIPE, **options):
        client.train(recipe, wait=False, **options)
        self.run_until_idle()
        return client.status().training

    def skip_backoff(self):
        with self.context.database.begin_write() as session:
            session.execute(update(Fault).values(retry_at=0))
            session.execute(update(Job).values(due=0))

    def get_rows(self, table):
        with self.context.database.begin_read() as session:
            return session.scalars(select(table)).all()
