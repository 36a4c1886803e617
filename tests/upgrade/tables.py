"""This app's rows as JSON, exactly as the columns hold them, in a form that any database takes.

Nothing here goes through today's models or fields, which could convert a value on its way.
"""

from datetime import datetime
from uuid import UUID

from django.apps import apps
from django.contrib.contenttypes.models import ContentType
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connections, models, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import F

APP = "durable_agent"


def models_at(migration):
    state = MigrationLoader(None).project_state((APP, migration))
    return list(state.apps.get_app_config(APP).get_models())


def dump(alias, migration):
    """From PostgreSQL, whose driver gives ids and times with their types."""
    tables = {}
    with connections[alias].cursor() as cursor:
        for model in models_at(migration):
            cursor.execute(f"SELECT * FROM {model._meta.db_table} ORDER BY {model._meta.pk.column}")
            columns = [column.name for column in cursor.description]
            rows = [dict(zip(columns, map(_as_json, row), strict=True)) for row in cursor]
            tables[model._meta.db_table] = rows
    return tables


def rebuild(alias, migration=None):
    """Drop the tables, and create them as of this migration. None stands for the latest."""
    connection = connections[alias]
    cascade = " CASCADE" if connection.vendor == "postgresql" else ""
    with connection.constraint_checks_disabled(), connection.cursor() as cursor:
        for table in connection.introspection.table_names(cursor):
            if table.startswith(f"{APP}_"):
                cursor.execute(f"DROP TABLE {table}{cascade}")
    MigrationRecorder(connection).migration_qs.filter(app=APP).delete()
    ContentType.objects.using(alias).filter(app_label=APP).delete()  # With their permissions.
    migrate(alias, migration)


def migrate(alias, migration=None):
    target = [migration] if migration else []
    call_command("migrate", APP, *target, database=alias, verbosity=0)


def load(alias, migration, tables):
    connection, old_models = connections[alias], models_at(migration)
    with (
        connection.constraint_checks_disabled(),
        transaction.atomic(alias),
        connection.cursor() as cursor,
    ):
        for model in old_models:
            table, fields = model._meta.db_table, model._meta.concrete_fields
            columns = ", ".join(connection.ops.quote_name(field.column) for field in fields)
            insert = f"INSERT INTO {table} ({columns}) VALUES ({', '.join(['%s'] * len(fields))})"
            rows = [
                [_as_parameter(row[field.column], field, connection) for field in fields]
                for row in tables[table]
            ]
            cursor.executemany(insert, rows)
        for statement in connection.ops.sequence_reset_sql(no_style(), old_models):
            cursor.execute(statement)


def move_times(delta):
    """Add `delta` to every stored time, as the test kit's `advance` subtracts from them."""
    for model in apps.get_app_config(APP).get_models():
        times = [one.name for one in model._meta.fields if isinstance(one, models.DateTimeField)]
        if times:
            model._default_manager.update(**{name: F(name) + delta for name in times})


def _as_json(value):
    return str(value) if isinstance(value, UUID | datetime) else value


def _as_parameter(value, field, connection):
    field = field.target_field if field.is_relation else field
    if value is not None and isinstance(field, models.UUIDField):
        return models.UUIDField().get_db_prep_value(UUID(value), connection)
    if value is not None and isinstance(field, models.DateTimeField):
        return connection.ops.adapt_datetimefield_value(datetime.fromisoformat(value))
    return value
