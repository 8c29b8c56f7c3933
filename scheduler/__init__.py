"""The scheduler: the periodic tasks that create and dispatch jobs, advance trainings and watch sources."""
