"""What the first task's annotation says of a record: its fields' names and kinds."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from django.utils.functional import cached_property
from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from durable_agent import registry
from durable_agent.errors import InvalidValue
from durable_agent.text import short_name, storable

Schema = dict[str, Any]


def fold(name: str) -> str:
    """Normalize a name, so that `Ticket ID`, `ticket-id` and `ticket_id` are equal."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


class Field(NamedTuple):
    kinds: frozenset[str]  # JSON Schema's types and formats. Empty if anything goes.
    required: bool
    choices: tuple[Any, ...] = ()  # Of a `Literal` or an enum.


@dataclass(frozen=True)
class Shape:
    """The fields that a reader of records expects, by which headers and cells are understood."""

    task: str
    fields: Mapping[str, Field]
    key_fields: Collection[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    parameter: str | None = None  # Set if the task takes one value, such as an id, not a record.
    takes_any_field: bool = False
    adapter: TypeAdapter[Any] | None = None

    @classmethod
    def of(cls, task: str, *, also: Collection[str] = ()) -> Self:
        """Return the shape of the task's first argument.

        `also` names further fields, which `--key`, `--title` or `--about` use.
        """
        types, title = registry.types_of(task), short_name(task)
        parameter = types.name_at(0)
        adapter = types.adapter(parameter) if parameter in types.signature.parameters else None
        root = _schema(adapter, by_alias=False)
        kinds = _kinds(root, root)
        if kinds and "object" not in kinds:
            return cls.of_one(title, parameter, adapter, also)
        models = [one for one in _members(root, root) if one.get("type") == "object"]
        fields = {
            name: Field(
                _kinds(schema, root),
                all(name in m.get("required", ()) for m in models),
                _choices([m.get("properties", {}).get(name, {}) for m in models], root),
            )
            for model in models
            for name, schema in model.get("properties", {}).items()
        }
        is_open = not fields or any(model.get("additionalProperties") for model in models)
        aliased = _names(_schema(adapter, by_alias=True))
        aliases = {a: name for a, name in zip(aliased, _names(root), strict=False) if a != name}
        return cls(title, fields, also, aliases, takes_any_field=is_open, adapter=adapter)

    @classmethod
    def of_one(
        cls, task: str, name: str, adapter: TypeAdapter[Any] | None, also: Collection[str] = ()
    ) -> Self:
        """Return the shape of a record that has a single value."""
        root = _schema(adapter, by_alias=False)
        only = Field(_kinds(root, root), True, _choices([root], root))
        return cls(task, {name: only}, also, parameter=name, adapter=adapter)

    @cached_property
    def known(self) -> set[str]:
        """The folded names by which a header is recognised."""
        return {self.identify(name) for name in (*self.fields, *self.key_fields)}

    @cached_property
    def required(self) -> list[str]:
        return [name for name, one in self.fields.items() if one.required]

    @cached_property
    def _spellings(self) -> dict[str, str]:
        written = {**self.aliases, **{name: name for name in self.fields}}
        return {fold(one): name for one, name in written.items()}

    def identify(self, name: str) -> str:
        """Return one name for every spelling of a field, including its alias."""
        return fold(self._spellings.get(fold(name), name))

    def spell(self, names: Iterable[str]) -> list[str]:
        """Return the names as the annotation writes them. Raises if two name the same field."""
        spelled: dict[str, str] = {}
        for name in names:
            own = name if name in self.fields else self._spellings.get(fold(name), name)
            if own in spelled:
                raise InvalidValue(
                    f"{storable(spelled[own], 60)!r} and {storable(name, 60)!r} name the same "
                    "field. Remove or rename one."
                )
            spelled[own] = name
        return list(spelled)

    def argument(self, value: Any) -> Any:
        """Return the task's argument for a record.

        A task that takes one value gets the field that has its parameter's name.
        """
        if self.parameter and isinstance(value, dict) and self.parameter in value:
            return value[self.parameter]
        return value

    def refused(self, values: dict[str, Any], among: Collection[str]) -> list[str]:
        """Those of the fields `among` whose values the annotation does not accept."""
        try:
            if self.adapter:
                self.adapter.validate_python(self.argument(values), strict=False, by_name=True)
        except ValidationError as error:
            places = {self.parameter or ""}
            for found in error.errors():
                tags = found.get("ctx", {}).get("discriminator", "").split("|")
                places |= {*map(str, found["loc"]), *tags}
            refused = set(map(self.identify, places))
            return [name for name in among if self.identify(name) in refused]
        except Exception:  # A validator may raise anything, which checking the record reports.
            return []
        return []

    def named(self, value: Any) -> Mapping[str, Any]:
        """The fields that a key can be made of."""
        if isinstance(value, dict):
            return {alias: value.get(name) for alias, name in self.aliases.items()} | value
        return {self.parameter: value} if self.parameter else {}

    def unused(self, value: Any) -> list[str]:
        """Return the record's fields that neither the task nor a template uses."""
        if self.takes_any_field or not isinstance(value, dict):
            return []
        return [name for name in value if self.identify(name) not in self.known]


class _Lenient(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


def _schema(adapter: TypeAdapter[Any] | None, *, by_alias: bool) -> Schema:
    return adapter.json_schema(by_alias=by_alias, schema_generator=_Lenient) if adapter else {}


def _names(root: Schema) -> list[str]:
    return [name for model in _members(root, root) for name in model.get("properties", ())]


def _members(schema: Schema, root: Schema) -> Iterator[Schema]:
    if reference := schema.get("$ref"):
        yield from _members(root["$defs"][reference.rpartition("/")[2]], root)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from _members(member, root)
    else:
        yield schema


def _choices(schemas: Iterable[Schema], root: Schema) -> tuple[Any, ...]:
    members = [one for schema in schemas for one in _members(schema, root)]
    listed = [value for one in members for value in one.get("enum", [one.get("const")])]
    return tuple(dict.fromkeys(value for value in listed if isinstance(value, str | int | float)))


def _kinds(schema: Schema, root: Schema) -> frozenset[str]:
    members = list(_members(schema, root))
    if not all("type" in one for one in members):
        return frozenset()
    return frozenset(one[word] for one in members for word in ("type", "format") if word in one)
