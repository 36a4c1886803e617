"""Which parameters of a list's address count, which are ignored, and which are refused."""

from collections.abc import Collection

from django.contrib.admin.options import IS_POPUP_VAR
from django.contrib.admin.views.main import SEARCH_VAR
from django.db.models import Model
from django.http import QueryDict

from durable_agent.admin.lists.filters import OF_CALLS, OF_RUNS
from durable_agent.admin.lists.paging import AFTER, BEFORE

BAD_VALUE = "A filter in this address has a value that it does not take."


class BadFilter(Exception):
    """The address asks for rows that the list cannot select, so it must show none."""


def for_list(given: QueryDict, model: type[Model], filters: Collection[str]) -> QueryDict:
    """Only the list's own parameters. Trackers and mail programs add others to any link.

    One that names a field or another list's filter is refused, whatever its value. Applying it
    would let an address probe what the page hides, and ignoring it would pass all rows off as the
    ones that it asks for.
    """
    own = {*filters, SEARCH_VAR, AFTER, BEFORE, IS_POPUP_VAR}  # `raw_id_fields` opens a popup.
    fields = model._meta.get_fields()
    meant_as_filters = {
        "pk",
        *(field.name for field in fields),
        *(getattr(field, "attname", field.name) for field in fields),
        *(one.parameter_name for one in (*OF_CALLS, *OF_RUNS)),
    }
    kept = QueryDict(mutable=True)
    for name, values in given.lists():
        if name in filters and not all(value.isprintable() for value in values):
            raise BadFilter(BAD_VALUE)
        if name == SEARCH_VAR and "\x00" in "".join(values):  # Django would then show every row.
            raise BadFilter(BAD_VALUE)
        if name in own:
            kept.setlist(name, values)
        elif name.partition("__")[0] in meant_as_filters:
            raise BadFilter(f"This list has no filter “{name}”.")
    return kept
