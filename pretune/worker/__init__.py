"""The Celery task, the device process, and the search that runs in it."""
