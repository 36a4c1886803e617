"""What this app adds to `celery worker` and `celery beat`: its own tasks, and their start-up."""
