"""One site, before and after its upgrade, as the cases see it.

A case has two halves. `before` runs on the released commit, and leaves runs behind. `after` runs on
today's code, finishes them, and says which calls that may take. Both use only public names.
"""

import io
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import django
import kombu.utils.json
import pytest
from django.contrib.auth import get_user_model
from django.core.management import CommandError, call_command

import durable_agent
from durable_agent.models import Run
from tests.site import app
from tests.upgrade import outside
from tests.upgrade.outside import provider

USERS = {"ada": 9001, "bob": 9002}


class Case:
    def before(self, old):
        """Start runs, and work on them until they are as the upgrade should find them."""

    def last(self, old):
        """The same for what a worker would move on. No worker runs after this."""

    def after(self, new):
        raise NotImplementedError


def cases_of(release):
    """By name: each public subclass of `Case` in the release's modules, and their `MORE_CASES`."""
    cases = {}
    for module in (import_module(f"{release.__name__}.{name}") for name in release.CASES):
        for name, value in vars(module).items():
            if isinstance(value, type) and Case in value.__mro__[1:] and name[0] != "_":
                cases[name] = value()
        cases |= getattr(module, "MORE_CASES", {})
    return cases


@contextmanager
def installed(release, settings, folder):
    """The release's settings, users and tasks, and the servers that those call."""
    cases_of(release)  # Their modules define the tasks.
    backend = "tests.upgrade.outside.MailBackend"
    if django.VERSION >= (6, 1):
        settings.MAILERS = {"default": {"BACKEND": backend}}
    else:
        settings.EMAIL_BACKEND = backend
    files = {"BACKEND": "django.core.files.storage.FileSystemStorage"}
    files["OPTIONS"] = {"location": folder / "storage"}
    settings.STORAGES = {**settings.STORAGES, "values": files}
    settings.SECRET_KEY = release.SECRET_KEY
    settings.DEFAULT_FROM_EMAIL = "help@example.com"
    settings.DURABLE_AGENT = {**settings.DURABLE_AGENT, **release.DURABLE_AGENT}
    for name, pk in USERS.items():
        get_user_model().objects.create_superuser(name, pk=pk)
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        outside.web_server(monkeypatch, folder.parent),
        outside.model_server(monkeypatch),
        patch.dict(app.tasks, import_module(f"{release.__name__}.tasks").TASKS),
    ):
        yield


def command(*arguments):
    """What `manage.py durable` prints, whether or not its report asks for a person."""
    out = io.StringIO()
    try:
        call_command("durable", *map(str, arguments), stdout=out, stderr=io.StringIO())
    except CommandError as error:
        if error.returncode != 1:
            raise
    return out.getvalue()


class Site:
    """What both halves of a case can do. `ref` is the case's name."""

    def __init__(self, ref, runs, drain):
        self.ref, self.runs, self.drain = ref, runs, drain
        self.ada, self.bob = get_user_model().objects.filter(username__in=USERS).order_by("pk")

    def run(self, name="run"):
        return Run.objects.get(pk=self.runs[name])

    def operation(self, name="run"):
        return self.run(name).operations.order_by("created_at").last()

    def start(self, signature, name="run", **options):
        run = durable_agent.start(signature, **options)
        self.runs[name] = str(run.pk)
        return run

    def approve(self, name="run", user=None, **options):
        approval = self.run(name).approvals.get(state="pending")
        durable_agent.approve(approval, user=user or self.ada, digest=approval.digest, **options)

    def resolve(self, name="run", attempt=1, **how):
        operation = self.operation(name)
        durable_agent.resolve(operation, attempt=attempt, user=self.ada, note="Checked.", **how)

    def reaches(self, state, name="run"):
        """Work until nothing moves. The run must then be in this state, or have this reason."""
        self.drain()
        run = self.run(name)
        assert (run.reason or run.state) == state, f"{run.state} {run.reason}: {run.detail}"
        return run

    def leave(self, signature, state, name="run", **options):
        self.start(signature, name, **options)
        return self.reaches(state, name)


class Upgraded(Site):
    def __init__(self, ref, stored, kit):
        super().__init__(ref, dict(stored["cases"][ref]), kit.drain)
        self.advance = kit.advance
        self.allowed = []
        self._old_effects = len(stored["provider"]["effects"])
        self._digests, self._celery_results = stored["digests"], stored["celery_results"]

    def approve(self, name="run", user=None, **options):
        """With the digest that the reviewer saw before the upgrade, so the approval must stand."""
        approval = self.run(name).approvals.get(state="pending")
        assert approval.digest == self._digests.get(str(approval.pk)), "Review was opened again."
        super().approve(name, user, **options)

    def approve_new(self, name="run"):
        """For an approval that today's code has opened."""
        self.reaches("approval", name)
        super().approve(name)

    def completes(self, result, *calls, name="run"):
        if (run := self.run(name)).state != "completed":
            run = self.reaches("completed", name)
        assert run.result == result
        self.has_called(*calls)

    def has_called(self, *calls):
        """These calls, and those that were named earlier, are all of this case's since the upgrade.

        Each is an action, followed by what its ref has after the case's name, as in `send/2`.
        """
        self.allowed += calls
        made = [
            action + ref.removeprefix(self.ref)
            for action, ref in provider.effects[self._old_effects :]
            if ref.partition("/")[0] == self.ref
        ]
        assert sorted(made) == sorted(self.allowed)

    def received(self, action, suffix=""):
        return provider.values[action, self.ref + suffix]

    def celery_result(self, name="run"):
        """What `get()` makes of the text that the release put into the result backend."""
        return kombu.utils.json.loads(self._celery_results[self.run(name).result_id])
