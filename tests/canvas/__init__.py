"""Each row of the tables in docs/reference/celery.md."""
