"""Results that Celery's JSON would change or refuse, wrapped so that they arrive unchanged."""

from dataclasses import asdict, dataclass
from typing import Any

from kombu.utils.json import register_type

from durable_agent import codec, registry


@dataclass(frozen=True)
class StoredResult:
    task: str
    json: str


def _unwrap(fields: dict[str, str]) -> Any:
    return registry.types_of(fields["task"]).result(codec.loads(fields["json"]))


def register() -> None:
    register_type(StoredResult, "durable_agent.result", asdict, _unwrap)
