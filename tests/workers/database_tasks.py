"""Tasks that use Django's connection."""

from celery import shared_task

from durable_agent import StepTask, WorkflowTask, db, parallel
from tests.site.models import Note
from tests.workers.tasks import add_one, call, draft, send_reviewed, write_note


@shared_task(base=StepTask)
def note_backend(seen: list[int]) -> list[int]:
    """Adds the id of the PostgreSQL process that serves this step."""
    with db.connection().cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return [*seen, cursor.fetchone()[0]]


@shared_task(base=StepTask)
def count_notes() -> str:
    return f"{Note.objects.count()} notes"


@shared_task(base=StepTask)
def query_and_call() -> None:
    """It has Django's connection for as long as the provider keeps it waiting."""
    Note.objects.count()
    call("query_and_call")


@shared_task(base=StepTask)
def driver() -> str:
    return db.connection().Database.__name__


@shared_task(base=WorkflowTask)
def a_bit_of_everything(text: str) -> str:
    write_note(text)
    total = sum(parallel(add_one.s(number) for number in range(2)))
    return send_reviewed(draft(f"{text} {total}"))
