from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError, CommandParser
from pydantic import ValidationError

from durable_agent import Conflict, start
from project.agent.tasks import support_agent
from project.desk.schemas import Message


class Command(BaseCommand):
    help = "Give a customer's message to the support agent, and print the id of its run."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("text", help="The message.")
        parser.add_argument("--by", required=True, help="Your username.")
        parser.add_argument("--email", required=True, help="The customer's address.")
        parser.add_argument("--name", help="The customer's name.")
        parser.add_argument("--category", help="Becomes a label of the run.")
        parser.add_argument("--id", help="The message's id at its source. Each starts one run.")

    def handle(self, *args: Any, by: str, **options: Any) -> str:
        user = User.objects.filter(username=by, is_active=True).first()
        if user is None:
            raise CommandError(f"There is no active user {by!r}. Make one with createsuperuser.")
        try:
            message = Message.model_validate(options)
            run = start(
                support_agent.s(message),
                key=f"agent:{message.id}" if message.id else None,
                by=user,
                title=message.title,
                about=message.about,
                labels={"team": "support", "category": message.category or "none"},
            )
        except ValidationError as error:
            finding = error.errors()[0]
            raise CommandError(f"{finding['loc'][0]}: {finding['msg']}.") from None
        except Conflict as error:
            raise CommandError(error) from None
        return str(run.pk)
