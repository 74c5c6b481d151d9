"""The Celery app, the state of each job, and worker heartbeats."""
