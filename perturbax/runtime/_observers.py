"""Lets a package above this one follow every Manager's saves, as drills do."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Progress(NamedTuple):
    """A call of `save` that is about to return."""

    step: int
    snapshots: Path | None  # This host's folder.
    settle: Callable[[], None]  # Returns once every rank is here, and all captures are used up.


Observer = Callable[[Progress], None]
_factories: list[Callable[[], Observer | None]] = []


def observe_saves(factory: Callable[[], Observer | None]) -> None:
    """Call `factory` for each new Manager, and what it returns after each of its saves."""
    _factories.append(factory)


def make_observers() -> list[Observer]:
    return [observer for factory in _factories if (observer := factory())]
