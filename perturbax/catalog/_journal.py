"""The files of a run's journal. None of them is needed to read a state."""

import contextlib
import dataclasses
import re
import secrets
from dataclasses import replace
from typing import TypeVar

from msgspec import Struct

from perturbax.errors import DamageError
from perturbax.formats import Healing, Incident, LogEntry, Trace, seal, unseal
from perturbax.saves import filenames
from perturbax.storage import Store, in_parallel

_MOST_ENTRIES, _LONGEST_CAUSE, _MOST_HOSTS, _LARGEST = 1000, 1000, 64, 2**24
_ENTRY = re.compile(rf"{filenames.INCIDENTS}(\d{{9}})-[0-9a-f]{{8}}")
_T = TypeVar("_T", bound=Struct)


@dataclasses.dataclass(frozen=True)
class Journal:
    """Each entry of the log is a file of its own, so no writer or kill can spoil another's."""

    store: Store

    def log(self, entry: LogEntry) -> None:
        """Add an entry, and drop the oldest beyond the limit."""
        keys, found = self._keys(), entry.incident
        found = replace(found, cause=_plain(found.cause)[:_LONGEST_CAUSE])
        found = replace(found, hosts=tuple(map(_plain, found.hosts[:_MOST_HOSTS])))
        number = int(keys[-1][1]) + 1 if keys else 0
        key = f"{filenames.INCIDENTS}{number:09d}-{secrets.token_hex(4)}"
        self.store.write(key, seal(LogEntry(found, entry.role, entry.lost_since)))
        in_parallel(self.store.delete, [old[0] for old in keys[: 1 - _MOST_ENTRIES]])

    def incidents(self) -> list[Incident]:
        """Oldest first. An entry whose writer was killed half-way is left out."""
        found: list[Incident] = []
        opened: int | None = None
        lost: list[tuple[float, float]] = []  # Spans of time, which are apart.
        for entry in in_parallel(lambda key: self._read_if_whole(key[0], LogEntry), self._keys()):
            if entry is None:
                continue
            incident = entry.incident
            if start := entry.lost_since:
                end = start + incident.seconds_lost
                counted = sum(max(min(b, end) - max(a, start), 0) for a, b in lost)
                lost = [(a, min(b, start)) for a, b in lost if a < start] + [(start, end)]
                incident = replace(incident, seconds_lost=round(max(end - start - counted, 0), 3))
            if entry.role == "closes" and opened is not None:
                found[opened], opened = _closed(found[opened], incident), None
                continue
            if entry.role == "opens":
                opened = len(found)
            found.append(incident)
        trace = self.trace()
        costs = dict(trace.costs) if trace else {}
        return [
            x if x.is_exact else replace(x, iteration_cost=costs.get(x.step - x.steps_lost))
            for x in found
        ]

    def healing(self) -> Healing:
        """Raises a `DamageError` if its file is not whole."""
        return self._read(filenames.HEALING, Healing) or Healing()

    def intact_healing(self) -> Healing:
        """To build on. A recovery reports the damage."""
        return self._read_if_whole(filenames.HEALING, Healing) or Healing()

    def write_healing(self, healing: Healing) -> None:
        self.store.write(filenames.HEALING, seal(healing))

    def trace(self) -> Trace | None:
        return self._read_if_whole(filenames.TRACE, Trace)

    def write_trace(self, trace: Trace) -> None:
        self.store.write(filenames.TRACE, seal(trace))

    def _keys(self) -> list[re.Match[str]]:
        keys = sorted(self.store.files(filenames.INCIDENTS, deep=False))
        return list(filter(None, map(_ENTRY.fullmatch, keys)))

    def _read(self, key: str, kind: type[_T]) -> _T | None:
        sealed = self.store.read(key, limit=_LARGEST)
        return None if sealed is None else unseal(sealed, kind, f"{self.store.root}/{key}")

    def _read_if_whole(self, key: str, kind: type[_T]) -> _T | None:
        with contextlib.suppress(DamageError):
            return self._read(key, kind)


def _closed(opened: Incident, recovery: Incident) -> Incident:
    restored = recovery.step - recovery.steps_lost
    step = max(opened.step, restored)
    return replace(
        recovery,
        time=opened.time,
        step=step,
        kind=opened.kind,
        hosts=tuple(dict.fromkeys(opened.hosts + recovery.hosts)),
        cause=opened.cause or recovery.cause,
        steps_lost=step - restored,
        is_estimate=False,
    )


def _plain(text: str) -> str:
    """Without what JSON cannot hold, such as the bytes of a path that are no text."""
    return text.encode(errors="replace").decode()
