"""Exporting a saved step for other programs, with only a part of it in memory at a time."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from typing import Literal

import jax.numpy as jnp
import msgspec
import numpy as np

from perturbax.catalog import find_origin
from perturbax.errors import InputError, StorageError
from perturbax.formats import StoredLeaf, names_of
from perturbax.layout.boxes import Box, assemble, box_shape
from perturbax.recovery._decision import Report
from perturbax.recovery._load import read_alone, request_to_load, warn_of
from perturbax.recovery._recovery import Saved, WithoutTemplate, reading
from perturbax.saves import Destination, ExportContents, Part, write_orbax, write_safetensors
from perturbax.state import cast_values

# This share of the state is read at a time, within bounds. Each batch replays all patches anew.
_NUM_BATCHES, _LEAST_BATCH, _MOST_BATCH = 16, 2**23, 2**30


@dataclasses.dataclass(frozen=True)
class Exported:
    report: Report
    where: str
    leaves: Sequence[StoredLeaf]
    last_patch: int  # The step of the run's newest patch, exact or not; or -1.


def export(
    directory: str | os.PathLike,
    out: str | os.PathLike,
    kind: Literal["orbax", "safetensors"],
    *,
    step: int | None = None,
    only: Sequence[str] = (),
    dtype: str | None = None,
) -> Exported:
    """Write a step of a run to `out`, which must not exist.

    Args:
        step: Any step that can be restored; by default the newest that is exact.
        only: Paths such as "params/encoder", of the parts to export. They keep their paths.
        dtype: The type that arrays of floating-point numbers are converted to.
    """
    floats = None if dtype is None else _float_type(dtype)
    destination = Destination(out, is_file=kind == "safetensors")
    with reading(directory):
        origin = find_origin(directory)
        if not (origin.only and origin.only.is_file):
            destination.check_apart_from(origin.catalog.store, is_one=origin.only is not None)
    exporter = _Exporter(destination, kind, only, floats)
    decision = read_alone(directory, request_to_load(step, step is None), exporter)
    warn_of(decision)
    last_patch = decision.last_steps.get("patch", -1)
    return Exported(decision.report(0, 1), destination.root, exporter.written, last_patch)


@dataclasses.dataclass
class _Exporter(WithoutTemplate):
    """Implements `Consumer`."""

    destination: Destination
    kind: str
    only: Sequence[str]
    floats: np.dtype | None
    written: Sequence[StoredLeaf] = ()

    def consume(self, saved: Saved) -> None:
        stored = saved.schema.leaves
        chosen = [j for j, leaf in enumerate(stored) if self._is_chosen(names_of(leaf.path))]
        for text in self.only:
            if not any(_is_under(names_of(stored[j].path), text) for j in chosen):
                near = ", ".join(_nearest(stored, text)[:12])
                raise InputError(
                    f"{saved.where} has nothing under {text}. It has {near}, and "
                    "`perturbax inspect --tree` shows the rest."
                )
        self.written = leaves = [self._convert(stored[j]) for j in chosen]

        def fetch(parts: list[Part]) -> Iterator[tuple[int, np.ndarray]]:
            for n, x in _read_in_batches(saved, [(chosen[i], box) for i, box in parts]):
                leaf = leaves[parts[n][0]]
                yield n, cast_values(x, leaf.numbers, leaf.path)

        notes = {"step": saved.decision.stamp.step, "exact": saved.decision.exact}
        contents = ExportContents(leaves, fetch, notes)
        nodes = (
            [x for x in saved.nodes() if self._is_chosen(x.names)] if self.kind == "orbax" else []
        )
        try:
            if self.kind == "orbax":
                write_orbax(self.destination, contents, nodes)
            else:
                write_safetensors(self.destination, contents)
        except OSError as error:
            raise StorageError(f"Could not write {self.destination.root}: {error}.") from error
        if any(self._is_chosen(names_of(path)) for path in saved.strings):
            saved.warn_of_strings()

    def _is_chosen(self, names: tuple[str, ...]) -> bool:
        return not self.only or any(_is_under(names, text) for text in self.only)

    def _convert(self, leaf: StoredLeaf) -> StoredLeaf:
        leaf = msgspec.structs.replace(leaf, grid=(1,) * len(leaf.grid), holders=0, padded_shape=())
        is_float = jnp.issubdtype(leaf.numbers, jnp.floating) and leaf.kind != "python"
        if self.floats is None or not is_float:
            return leaf
        return msgspec.structs.replace(leaf, dtype=self.floats.name, data_dtype=self.floats.name)


def _read_in_batches(saved: Saved, parts: list[Part]) -> Iterator[tuple[int, np.ndarray]]:
    """The index and the values of each of `parts`."""
    leaves = saved.schema.leaves
    for batch in _batches(saved, parts):
        wanted: list[list[Box]] = [[] for _ in leaves]
        for j, box in (parts[n] for n in batch):
            wanted[j].append(box)
        with reading(saved.where):
            found = saved.read(wanted)
        for n in batch:
            j, box = parts[n]
            yield n, assemble(box, found[j], leaves[j].numbers, leaves[j].data_shape)
        del found


def _batches(saved: Saved, parts: list[Part]) -> Iterator[list[int]]:
    most = min(max(saved.schema.nbytes // _NUM_BATCHES, _LEAST_BATCH), _MOST_BATCH)
    batch, total = [], 0
    for some, size in _units(saved, parts):
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch += some
        total += size
    yield batch


def _units(saved: Saved, parts: list[Part]) -> list[tuple[list[int], int]]:
    """The parts that are best read together, and the bytes that this brings into memory.

    Only a full checkpoint of today's format yields a part of a shard without reading it all.
    """
    leaves, route = saved.schema.leaves, saved.decision.route
    if route and len(route.entries) == 1 and route.entries[0].version > 1:
        sizes = (math.prod(box_shape(box)) * leaves[j].numbers.itemsize for j, box in parts)
        return [([n], size) for n, size in enumerate(sizes)]
    groups, units = {j: tuple(group) for group in saved.tied for j in group}, {}
    for n, (j, _) in enumerate(parts):
        units.setdefault(groups.get(j, (j,)), []).append(n)
    return [(some, sum(leaves[j].nbytes for j in group)) for group, some in units.items()]


def _is_under(names: tuple[str, ...], text: str) -> bool:
    """Whether `text` is the start of a path: as JAX writes it, or with slashes or dots."""
    starts = [names[:n] for n in range(1, len(names) + 1)]
    spellings = {mark.join(start) for start in starts for mark in "/."}
    return text.strip("/") in spellings or names_of(text) in starts


def _nearest(leaves: Sequence[StoredLeaf], text: str) -> list[str]:
    """The paths that go on from the longest start of `text` that leads somewhere."""
    wanted, paths = names_of(text.replace("/", ".")), [names_of(leaf.path) for leaf in leaves]
    while wanted and not any(path[: len(wanted)] == wanted for path in paths):
        wanted = wanted[:-1]
    near = (path[: len(wanted) + 1] for path in paths if path[: len(wanted)] == wanted)
    return list(dict.fromkeys(map("/".join, near)))


def _float_type(name: str) -> np.dtype:
    try:
        if jnp.issubdtype(dtype := jnp.dtype(name), jnp.floating) and dtype.name == name:
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    raise InputError(f"{name!r} is no floating-point type. Pass one like bfloat16 or float32.")
