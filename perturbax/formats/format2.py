"""Records of format 2 as today's. Its other files have today's types, and lie in `full/<step>`."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from perturbax.formats._capture import Stamp
from perturbax.formats._fields import Count
from perturbax.formats._records import Name, Record
from perturbax.formats._seal import body_of, refusing

METRICS_SUFFIX = re.compile(r"metrics(\d+)")  # Of a file beside the record. The highest counts.


class _Retention(Struct):
    """The fields that today's records have in another form."""

    stamp: Stamp
    counts: bool = False
    aside: tuple[tuple[Name, Count], ...] = ()


class _Metrics(Struct):
    name: Name
    stamp: Stamp


def read_record(sealed: bytes, source: object) -> Record:
    """Every job had a `keep`, and what it set aside is taken to be so since this save."""
    with refusing(source):
        fields: dict[str, Any] = msgspec.json.decode(body_of(sealed), type=dict)
        old = msgspec.convert(fields, _Retention)
        fields |= {
            "reason": "automatic" if old.counts else "other",
            "has_keep": True,
            "aside": [(name, old.stamp.time) for name, _ in old.aside],
            "parent_folder": "full/",
        }
        return msgspec.convert({"version": 2} | fields, Record)


def add_metrics(record: Record, sealed: bytes, source: object) -> Record:
    """`record`, with the metrics that a second `save` of its step put in a file of their own."""
    with refusing(source):
        found = msgspec.json.decode(body_of(sealed), type=_Metrics)
        if found.name != record.name:
            raise ValueError("it is of another save")
    stamp = record.stamp.with_metrics(None, found.stamp.metrics)
    return msgspec.structs.replace(record, stamp=stamp)
