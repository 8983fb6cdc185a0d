"""What one call of `save` hands to the levels."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct, structs

from perturbax.formats._fields import Count
from perturbax.formats._schema import Schema
from perturbax.layout.boxes import Box, Pieces, assemble, contains, within

Wanted = Sequence[Sequence[Box]]  # For each leaf, the boxes that a rank needs.


_Amount = Annotated[float, Meta(ge=0, le=1e30)]


class Tally(Struct, frozen=True, omit_defaults=True):
    """A run's time up to one save, over all its restarts. Times are in seconds."""

    cause: Literal["due", "forced", "notice"] = "due"  # Of that save.
    up: _Amount = 0.0  # From each job's first save to its end.
    saving: _Amount = 0.0
    restarting: _Amount = 0.0
    repeating: _Amount = 0.0
    failures: Count = 0
    covered: Count = 0  # The failures at which snapshots were being taken,
    outages: Count = 0  # and of those, the ones that needed durable storage all the same.
    costs: dict[str, _Amount] = {}  # What its writer had last measured.


class Stamp(Struct, frozen=True):
    """What every checkpoint, patch and snapshot says about the save that it is of."""

    step: Count
    time: float  # Seconds since 1970, on the writer's clock; 0 if unknown.
    ever_approximate: bool
    measured: str = "null"  # The `metrics` as JSON text, which unlike a record can hold NaN.
    tally: Tally | None = None
    not_finite: tuple[str, ...] = ()  # The paths of the leaves that hold an infinity or NaN.
    watch: str | None = None  # Of a watched run, as JSON: the metric's name, its detector's state,
    is_suspect: bool = False  # and whether that had doubts. Then no recovery chooses the save.
    verdict: str | None = None  # The token of the one that its job restored under, or "".

    def __post_init__(self) -> None:
        json.loads(self.measured)
        _, _, _ = json.loads(self.watch or "[0, 0, 0]")

    @property
    def metrics(self) -> Any:
        """What was passed to `save` for this step, as JSON data; or None."""
        return json.loads(self.measured)

    def with_metrics(self, earlier: Any, later: Any) -> "Stamp":
        return structs.replace(self, measured=json.dumps(self.merge_metrics(earlier, later)))

    @staticmethod
    def merge_metrics(earlier: Any, later: Any) -> Any:
        """The metrics of a step that was given both. Dictionaries add up; otherwise later wins."""
        if isinstance(earlier, dict) and isinstance(later, dict):
            return earlier | later
        return earlier if later is None else later


@dataclasses.dataclass(frozen=True)
class Capture:
    """This rank's shards at one step, in host memory that nothing else writes to."""

    schema: Schema
    pieces: Sequence[Pieces]  # For each leaf, the boxes that some level asked for.
    stamp: Stamp
    extra: str  # This rank's, as JSON.
    inherited: tuple[str, ...] | None = None  # As in a snapshot's `GroupMember`.

    def shard(self, i: int, n: int) -> np.ndarray:
        return self.read(i, self.schema.leaves[i].box(n))

    def read(self, i: int, box: Box) -> np.ndarray:
        """Any box of leaf `i` that its pieces cover: a view, if one piece has it all."""
        pieces, leaf = self.pieces[i], self.schema.leaves[i]
        if box not in pieces:
            for outer, values in pieces.items():
                if contains(outer, box):
                    return values[within(box, outer)]
        return assemble(box, pieces, leaf.numbers, leaf.data_shape)
