"""A scheme applied to a list of shards that may differ in size, in NumPy.

Each host's tree is packed into segments. The segments of a stripe are then padded to one length and
stacked, which gives the rows that a code works on.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from perturbax.codes import _sums
from perturbax.codes._forms import Form, describe, form_of, from_host, is_traced, to_host
from perturbax.codes._packing import lift_share, pack, share_counts, unpack
from perturbax.codes._rows import Rows
from perturbax.codes._symbols import Symbols, lower
from perturbax.codes._trees import require_digits
from perturbax.codes.stripes import Stripe, Stripes
from perturbax.errors import InputError
from perturbax.layout import num_words, to_words

_BLANK = object()  # In place of a lost shard.


class _Contents(NamedTuple):
    """A description of all the encoded shards, so that a lost one needs no template."""

    stripes: Stripes
    structure: Any
    names: tuple[str, ...]
    replicas: tuple[int, ...]  # For each leaf, the number of hosts if it is replicated, or else 0.
    forms: tuple[tuple[Form, ...], ...]  # By host, then by leaf.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Held:
    """The checksums that one host keeps: for each of its slots, the sums of `pack`'s arrays."""

    slots: list[list[np.ndarray]]
    host: int = dataclasses.field(metadata={"static": True})
    contents: _Contents = dataclasses.field(repr=False, metadata={"static": True})


def encode(stripes: Stripes, shards: Sequence[Any], replicated: Any) -> list[Held]:
    """What each compute host and then each holder keeps. The arguments are `Scheme.encode`'s."""
    contents = _survey(stripes, shards, replicated)
    packed = [_pack(contents, host, shard) for host, shard in enumerate(shards)]
    held = [Held([], host, contents) for host in range(stripes.num_hosts + stripes.num_holders)]
    for stripe in stripes.all:
        sums = [_sums.encode(matrix, rows) for matrix, rows in _stack(stripes, stripe, packed)]
        for j, piece in enumerate(stripe.checksums):
            held[piece.host].slots.append([rows[j] for rows in sums])
    return held


def decode(
    stripes: Stripes, shards: Sequence[Any], held: Sequence[Any], lost: frozenset[int]
) -> list[Any]:
    """`shards` with those of the `lost` hosts rebuilt from `held`, the result of `encode`.

    The caller has checked that no stripe has lost more pieces than its code can rebuild.
    """
    contents = _common_contents(stripes, held, lost)
    packed = [_pack(contents, h, _BLANK if h in lost else x) for h, x in enumerate(shards)]
    for stripe, plan in stripes.damaged(lost):
        for i, form in enumerate(contents.forms[0]):
            if not contents.replicas[i]:
                require_digits(f"shards[i]{contents.names[i]}", form.dtype, plan)
        sums = [None if p.host in lost else held[p.host].slots[p.slot] for p in stripe.checksums]
        spare = next(entry for entry in sums if entry is not None)  # Stands in for the lost ones.
        for a, (matrix, rows) in enumerate(_stack(stripes, stripe, packed)):
            with np.errstate(over="ignore"):
                _sums.decode(matrix, rows, np.stack([(entry or spare)[a] for entry in sums]), plan)
            for piece in stripe.data:
                if piece.host in lost:
                    packed[piece.host][a].write(piece.slot, 0, rows.array[piece.number])
    symbols = []
    for forms, arrays in zip(contents.forms, packed, strict=True):
        pairs = zip(forms, contents.replicas, strict=True)
        counts = [share_counts(form, stripes.code.exact, replicas) for form, replicas in pairs]
        symbols.append(unpack([rows.array.ravel() for rows in arrays], counts))
    return [_unpack(contents, h, symbols) if h in lost else shard for h, shard in enumerate(shards)]


def _survey(stripes: Stripes, shards: Sequence[Any], replicated: Any) -> _Contents:
    """Describe the shards, and check that they have one structure and can be summed."""
    pairs, structure = jax.tree.flatten_with_path(shards[0])
    names = tuple(jax.tree_util.keystr(path) for path, _ in pairs)
    try:
        shared = list(map(bool, jax.tree.leaves(jax.tree.broadcast(replicated, shards[0]))))
    except ValueError as error:
        raise InputError(f"`replicated` must be a prefix of a shard's tree: {error}") from None
    forms = tuple(_forms(structure, names, host, shard) for host, shard in enumerate(shards))
    for host, shard in enumerate(shards):
        for i, leaf in enumerate(jax.tree.leaves(shard)):
            first = pairs[i][1]
            if forms[host][i].dtype != forms[0][i].dtype:
                problem = f"is {forms[host][i].dtype}, unlike shards[0]. Give them one dtype"
            elif shared[i] and to_host(leaf).tobytes() != to_host(first).tobytes():
                problem = "differs from that of shards[0]. Do not mark it as replicated"
            else:
                continue
            raise InputError(f"shards[{host}]{names[i]} {problem}.")
    return _Contents(stripes, structure, names, tuple(len(shards) * x for x in shared), forms)


def _forms(structure: Any, names: tuple[str, ...], host: int, shard: Any) -> tuple[Form, ...]:
    leaves, found = jax.tree.flatten(shard)
    if found != structure:
        raise InputError(f"shards[{host}] is a {found}, but every shard must be a {structure}.")
    if is_traced(leaves):
        raise InputError("A list of shards is coded in NumPy. Under `jit`, use `on_mesh`.")
    return tuple(form_of(f"shards[{host}]{n}", leaf) for n, leaf in zip(names, leaves, strict=True))


def _common_contents(stripes: Stripes, held: Sequence[Any], lost: frozenset[int]) -> _Contents:
    """The description that the survivors hold, checked to be the same in all of them."""
    alive = [(host, entry) for host, entry in enumerate(held) if host not in lost]
    for host, entry in alive:
        fits = isinstance(entry, Held) and (entry.host, entry.contents.stripes) == (host, stripes)
        if not fits or entry.contents != alive[0][1].contents:
            raise InputError(
                f"checksums[{host}] is not what this scheme's `encode` gave to host {host}. "
                "If it is missing, list the host in `lost`."
            )
    return alive[0][1].contents


def _pack(contents: _Contents, host: int, shard: Any) -> list[Rows]:
    """One host's shard as rows of segments, checked against its description."""
    stripes, forms, symbols = contents.stripes, contents.forms[host], []
    if shard is _BLANK:
        zeros = [np.zeros(num_words(form.shape, form.dtype), np.uint32) for form in forms]
        shard = contents.structure.unflatten(map(from_host, zeros, forms))
    found = _forms(contents.structure, contents.names, host, shard)
    for i, leaf in enumerate(jax.tree.leaves(shard)):
        if describe(found[i]) != describe(forms[i]):
            raise InputError(
                f"shards[{host}]{contents.names[i]} is {describe(found[i])}, but was "
                f"{describe(forms[i])} when it was encoded. Pass the shards that were encoded."
            )
        symbols.append(lift_share(to_host(leaf), stripes.code.exact, contents.replicas[i], host))
    return [Rows.of(x, stripes.num_segments) for x in pack(stripes, symbols)]


def _stack(stripes: Stripes, stripe: Stripe, packed: list[list[Rows]]) -> list[tuple[Any, Rows]]:
    """For each packed array, its matrix and the stripe's segments, padded to the longest."""
    matrices, stacks = stripes.code._matrices, []
    for a in range(len(packed[0])):
        segments = [packed[piece.host][a].array[piece.slot] for piece in stripe.data]
        rows = np.zeros((matrices.num_data, max(map(len, segments))), segments[0].dtype)
        for row, segment in zip(rows, segments, strict=False):
            row[: len(segment)] = segment
        stacks.append((matrices.weights if a else matrices.binary, Rows.of(rows, len(rows))))
    return stacks


def _unpack(contents: _Contents, host: int, symbols: list[list[Symbols]]) -> Any:
    """One host's shard. Its replicated leaves are put together from every host's symbols."""
    leaves = []
    for i, form in enumerate(contents.forms[host]):
        own = symbols[host][i]
        if contents.replicas[i]:
            own = Symbols(np.hstack([shares[i].words for shares in symbols]))
        words = own.words if own.values is None else to_words(lower(own, form.shape, form.dtype))
        leaves.append(from_host(words, form))
    return contents.structure.unflatten(leaves)
