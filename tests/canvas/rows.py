"""Marks that tie a test to rows of the tables in docs/reference/celery.md."""

CANVAS, CALLING, TASK, RUNNING = "Canvas", "Calling options", "Task options", "Running tasks"

tested = set()


def works(table, *names):
    return _behind("Works", table, names)


def refused(table, *names):
    return _behind("Refused", table, names)


def _behind(status, table, names):
    def mark(test):
        tested.update((table, name, status) for name in names)
        return test

    return mark
