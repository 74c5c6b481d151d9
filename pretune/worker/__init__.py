"""The Celery task, the launcher and its probes."""
