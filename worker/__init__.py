"""Job execution, in a local process pool or in Celery workers."""
