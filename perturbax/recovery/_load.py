"""Reading a run from outside it: `load` and `history`. Neither changes anything."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from perturbax.catalog import Journal, Save, check_not_misplaced, find_origin, list_saves
from perturbax.cluster import ALONE, JaxCoordinator, Peers
from perturbax.counts import whole_number
from perturbax.errors import DamageWarning, InputError
from perturbax.formats import Incident, Rename, StoredLeaf, keys_of, nest
from perturbax.health import wait_for_dropped
from perturbax.layout.boxes import Box, assemble, box_of, whole
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.recovery._decision import Decision, Report, RestoreRequest
from perturbax.recovery._recovery import Consumer, Recovery, Saved, WithoutTemplate, reading
from perturbax.recovery._template import TemplateReader, on_devices
from perturbax.state import (
    check_flags,
    check_not_tied,
    check_not_traced,
    describe_state,
    from_arrays,
    to_arrays,
)
from perturbax.storage import open_store

_TIMEOUT = 3600.0  # Seconds that a rank waits for the others, who may read far more than it does.


def load(
    directory: str | os.PathLike,
    template: PyTree = None,
    *,
    step: int | None = None,
    rename: Rename = None,
    exact: bool = True,
    allow_cast: bool = False,
    allow_missing: bool = False,
    allow_unused: bool = True,
) -> tuple[PyTree, Report]:
    """A saved state, or a part of it, and where it came from. The run may be going on meanwhile.

    Only the leaves of `template` are read. If its shardings span the job's processes, all must
    call this together, and all get the same step. Otherwise each process loads for itself.

    Args:
        directory: A run or one of its checkpoints, of perturbax or of plain Orbax; a safetensors
            file, or a Hugging Face folder of them; or a msgpack file of Flax's.
        template: Arrays or `ShapeDtypeStruct`s at the paths that they had in the saved state. The
            result has their containers and shardings. Without it, the result is all that was
            saved, as nested dictionaries of NumPy arrays.
        step: The step to load; by default the newest.
        rename: A dictionary or a function, from the name of a template's leaf to the saved name, or
            to None to keep the template's value. A name is the keys joined by dots. In a
            dictionary it may also be that of a part, such as "params.encoder".
        exact: Pass over patches that are approximate.
        allow_cast: Convert leaves that were saved with another type than the template's.
        allow_missing: Keep the template's value for leaves that were not saved.
        allow_unused: Let the template lack leaves that were saved.

    Raises:
        InputError: Nothing was saved, or the template differs in a way that is not allowed.
        DamageError: No state that was asked for is intact.
    """
    exact, cast, missing, unused = check_flags(
        exact=exact, allow_cast=allow_cast, allow_missing=allow_missing, allow_unused=allow_unused
    )
    request = dataclasses.replace(
        request_to_load(step, exact),
        allow_cast=cast,
        allow_missing=missing,
        allow_unused=unused,
        rename=rename,
    )
    if template is None and rename is not None:
        raise InputError("`rename` starts from the names of a template's leaves. Pass a template.")
    wait_for_dropped()
    rank, size = jax.process_index(), jax.process_count()
    if template is None:
        decision = read_alone(directory, request, everything := _Everything())
        state, report = everything.state, decision.report(rank, size)
    else:
        check_not_traced(template)
        check_not_tied(template)
        if not jax.tree.leaves(arrays := to_arrays(on_devices(template), size)):
            raise InputError(
                "`template` holds no arrays. Pass `load` the directory, and then a pytree of "
                "arrays or `ShapeDtypeStruct`s; or no template, for all that was saved."
            )
        leaves = describe_state(arrays)
        peers, boxes = _choose_peers(leaves, request), list(map(_own_boxes, leaves))
        reader = TemplateReader(arrays, leaves, boxes, request.allow, peers=peers)
        decision = _read(peers, directory, request, reader)
        state = from_arrays(template, reader.build(peers))
        report = reader.explain(decision.report(rank, size))
    warn_of(decision)
    return state, report


def history(directory: str | os.PathLike, *, aside: bool = False) -> list[Save]:
    """The full checkpoints and patches of a run, oldest first. It reads none of their values.

    Args:
        directory: As for `load`. If nothing was saved there yet, the list is empty.
        aside: Also list those that a rollback has set aside.
    """
    wait_for_dropped()
    with reading(directory):
        origin = find_origin(directory)
        found = origin.history()
        saves = list_saves(origin, found)
        below = [] if saves or found.damage else check_not_misplaced(origin.catalog.store)
    if found.damage:
        message = f"The history has gaps: {'; '.join(found.damage)}."
        warnings.warn(message, DamageWarning, stacklevel=2)
    if below:
        message = f"Nothing was saved in {origin.catalog.where()}, but {below[0]} holds a run."
        warnings.warn(message, stacklevel=2)
    return [save for save in saves if aside or not save.aside]


def list_leaves(
    directory: str | os.PathLike, step: int | None = None
) -> tuple[int, Sequence[StoredLeaf]]:
    """A step that can be restored, by default the newest, and its leaves without their values."""
    decision = read_alone(directory, request_to_load(step, False), found := _Outline())
    return decision.stamp.step, found.stored


def incidents(directory: str | os.PathLike) -> list[Incident]:
    """What has gone wrong in a run, oldest first: the last 500 or more.

    A death is listed once the next job has begun to save.

    Args:
        directory: That of the run. If nothing was saved there yet, the list is empty.
    """
    wait_for_dropped()
    with reading(directory):
        return Journal(find_origin(directory).catalog.store).incidents()


def request_to_load(step: int | None, exact: bool) -> RestoreRequest:
    """Stored patches say how to replay them, so a reader needs no policy."""
    step = None if step is None else whole_number("step", step, 0)
    return RestoreRequest(step, exact, has_policy=True, patch_every=0, is_load=True)


def read_alone(
    directory: str | os.PathLike, request: RestoreRequest, consumer: Consumer
) -> Decision:
    """Give `consumer` the state that `request` asks for, whatever other processes do."""
    return _read(ALONE, directory, request, consumer)


def warn_of(decision: Decision) -> None:
    if decision.damage:
        found = "; ".join(decision.damage)
        message = f"Loaded step {decision.stamp.step} in spite of damage: {found}."
        warnings.warn(message, DamageWarning, stacklevel=3)
    for caution in decision.cautions:
        warnings.warn(caution, stacklevel=3)


def _read(
    peers: Peers, directory: str | os.PathLike, request: RestoreRequest, consumer: Consumer
) -> Decision:
    def compare(asked: list[str]) -> None:
        if rank := next((rank for rank, x in enumerate(asked) if x != asked[0]), None):
            raise InputError(
                f"Rank 0 loads {asked[0]}, but rank {rank} loads {asked[rank]}. The template "
                "spans both, so pass the same arguments on each."
            )

    find = functools.cache(reading(directory)(lambda: find_origin(directory)))

    def describe() -> str:
        only = find().step  # Here, a failure reaches the other ranks.
        if None not in (only, request.step) and only != request.step:
            raise InputError(
                f"{directory} is one checkpoint, of step {only}. For step {request.step}, pass "
                "the run's folder."
            )
        return f"{open_store(directory).root} (step={request.step}, exact={request.exact})"

    peers.agree("load a state", describe, compare, (str, None))
    recovery = Recovery(peers, find(), request, consumer)
    with jax.set_mesh(None):
        recovery.look()
        return recovery.run()


def _choose_peers(leaves: Sequence[Leaf], request: RestoreRequest) -> Peers:
    """The processes that share the template's arrays, and so must read the same step."""
    shardings = {x.sharding for x in leaves if x.sharding is not None and not x.is_per_host}
    ranks = {device.process_index for x in shardings for device in x.device_set}
    if any(leaf.is_per_host for leaf in leaves):
        ranks = set(range(jax.process_count()))
    if len(ranks) == jax.process_count() > 1:
        return Peers(JaxCoordinator(), "load", _TIMEOUT)
    if len(ranks) > 1 and request.step is None:
        raise InputError(
            f"The template spans {len(ranks)} of the job's {jax.process_count()} processes, which "
            "cannot agree on the newest step without the others. Pass `step`."
        )
    return ALONE


def _own_boxes(leaf: Leaf) -> list[Box]:
    """Where the shards that this process is to hold lie in the leaf's data."""
    shape = StoredLeaf.of(leaf).data_shape
    if 0 in shape or leaf.sharding is None:
        return [] if 0 in shape else [whole(shape)]
    if leaf.is_per_host:
        return [((jax.process_index(), jax.process_index() + 1), *whole(shape[1:]))]
    indices = leaf.sharding.addressable_devices_indices_map(leaf.shape).values()
    return sorted({box_of(index or (), shape) for index in indices})


class _Everything(WithoutTemplate):
    """Implements `Consumer`, for no template."""

    state: Any = None

    def consume(self, saved: Saved) -> None:
        leaves = saved.schema.leaves
        found = saved.read([[whole(x.data_shape)] if x.num_shards else [] for x in leaves])
        values = []
        for leaf, pieces in zip(leaves, found, strict=True):
            x = assemble(whole(leaf.data_shape), pieces, leaf.numbers)
            values.append(np.require(x, requirements="W"))
            pieces.clear()
        self.state = nest([keys_of(leaf.path) for leaf in leaves], values)
        saved.warn_of_strings()


class _Outline(WithoutTemplate):
    """Implements `Consumer`, and reads no values."""

    stored: Sequence[StoredLeaf] = ()

    def consume(self, saved: Saved) -> None:
        self.stored = saved.schema.leaves
