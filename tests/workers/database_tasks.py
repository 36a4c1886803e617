"""Tasks that use Django's connection."""

from asgiref.sync import sync_to_async
from celery import shared_task

from durable_agent import SendTask, StepTask, WorkflowTask, db, parallel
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


OTHER_DATABASES = {
    "other": {},
    "kept": {"CONN_MAX_AGE": None},
    "pooled": {"OPTIONS": {"pool": {"min_size": 2}}},
}


def _touch_other_database() -> None:
    for alias in OTHER_DATABASES:
        Note.objects.using(alias).filter(text="nothing").update(text="")


@shared_task(base=StepTask)
def use_other_and_call(*_: object) -> None:
    _touch_other_database()
    call("use_other_and_call")


@shared_task(base=SendTask, review=None)
def use_other_and_send(*_: object) -> None:
    _touch_other_database()
    call("use_other_and_send")


@shared_task(base=SendTask, review=None)
async def use_other_and_send_async(*_: object) -> None:
    await sync_to_async(_touch_other_database)()
    await sync_to_async(call)("use_other_and_send")


@shared_task(base=WorkflowTask)
def read_other_between_steps() -> None:
    for _ in range(2):
        use_other_and_call()
        for alias in OTHER_DATABASES:
            Note.objects.using(alias).count()
        use_other_and_send()
