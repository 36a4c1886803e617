"""Reading a file from a project's own code."""

import logging
from collections.abc import Iterator
from typing import Any

from durable_agent import codec, registry
from durable_agent.bulk.findings import Findings
from durable_agent.bulk.records.files import read
from durable_agent.bulk.records.record import until_unreadable
from durable_agent.bulk.records.shape import Shape
from durable_agent.errors import InvalidValue

log = logging.getLogger(__name__)


def read_inputs(path: str, task: str) -> Iterator[Any]:
    """Each record of a file, as the task of this name would get it from `durable start --each`.

    After the last, it raises `InvalidValue` if any was bad, and names their lines.
    """
    shape, types, findings = Shape.of(task), registry.types_of(task), Findings()
    for record in until_unreadable(read(path, shape, log.warning), findings):
        try:
            if record.problem:
                raise InvalidValue(record.problem)
            [value], _ = types.arguments([codec.encode(shape.argument(record.value))], {})
        except Exception as error:  # A validator of the task's may raise anything.
            findings.note(record.line, error)
        else:
            yield value
    if findings:
        raise findings.error("Nothing was started", path)
