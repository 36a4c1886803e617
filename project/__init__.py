"""The example site: a small support desk. docs/explanation/example.md is its tour."""

from project.celery import app as celery_app

__all__ = ["celery_app"]
