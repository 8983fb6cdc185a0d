"""The types of stored fields, and the check that several agree.

A digest shows that a file is as it was written, not that it makes sense. So nothing is allocated,
looped over or opened on a file's word until its record has been built, which runs these checks.
"""

from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]
Sizes = Annotated[tuple[Positive, ...], Meta(max_length=64)]
Axes = Annotated[tuple[str, ...], Meta(max_length=64)]
TypeName = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{2,30}$")]
MOST_DEVICES = 2**20
NumRanks = Annotated[int, Meta(ge=1, le=MOST_DEVICES)]


def require(holds: bool, problem: str) -> None:
    """Refuse the record that is being built, unless this `holds`."""
    if not holds:
        raise ValueError(problem)


def stays_inside(name: str) -> bool:
    """Whether a folder joined with `name` is a path within that folder."""
    return "\0" not in name and not {"", ".", ".."} & {*name.split("/")}
