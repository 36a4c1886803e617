"""The records of a CSV or NDJSON file, in the shape that their reader asks for."""

from durable_agent.bulk.records import json_text
from durable_agent.bulk.records.files import read, read_bytes
from durable_agent.bulk.records.inputs import read_inputs
from durable_agent.bulk.records.keys import FieldTemplate
from durable_agent.bulk.records.record import NO_INPUT, BadFile, Record, until_unreadable
from durable_agent.bulk.records.shape import Shape

__all__ = [
    "NO_INPUT",
    "BadFile",
    "FieldTemplate",
    "Record",
    "Shape",
    "json_text",
    "read",
    "read_bytes",
    "read_inputs",
    "until_unreadable",
]
