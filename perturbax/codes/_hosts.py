"""A scheme applied to a list of shards that may differ in size, in NumPy.

Each host's tree is packed into segments. The segments of a stripe are then padded to one length and
stacked, which gives the rows that a code works on.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from perturbax.codes._forms import Form, describe, form_of, from_host, is_traced, to_host
from perturbax.codes._leaves import decode_values, decode_words, encode_words
from perturbax.codes._packing import pack, share_counts, take_share, unpack
from perturbax.codes._symbols import Symbols, lift, lower, matmul, value_dtype
from perturbax.codes._trees import require_digits
from perturbax.codes.stripes import Stripe, Stripes
from perturbax.errors import InputError
from perturbax.layout import to_words


class _Contents(NamedTuple):
    """A description of all the encoded shards, so that a lost one needs no template."""

    stripes: Stripes
    structure: Any
    names: tuple[str, ...]
    replicated: tuple[bool, ...]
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
    contents, matrices = _survey(stripes, shards, replicated), stripes.code._matrices
    packed = [_pack(contents, host, shard) for host, shard in enumerate(shards)]
    held = [Held([], host, contents) for host in range(stripes.num_hosts + stripes.num_holders)]
    for stripe in stripes.all:
        words, *values = _stack(stripe, packed, matrices.num_data)
        sums = [encode_words(matrices, words), *(matmul(matrices.weights, rows) for rows in values)]
        for j, piece in enumerate(stripe.checksums):
            held[piece.host].slots.append([rows[j] for rows in sums])
    return held


def decode(
    stripes: Stripes, shards: Sequence[Any], held: Sequence[Any], lost: frozenset[int]
) -> list[Any]:
    """`shards` with those of the `lost` hosts rebuilt from `held`, the result of `encode`.

    The caller has checked that no stripe has lost more pieces than its code can rebuild.
    """
    contents, matrices = _common_contents(stripes, held, lost), stripes.code._matrices
    packed = [
        _blank(contents, host) if host in lost else _pack(contents, host, shard)
        for host, shard in enumerate(shards)
    ]
    for stripe, plan in stripes.damaged(lost):
        for name, form, shared in zip(
            contents.names, contents.forms[0], contents.replicated, strict=True
        ):
            if not shared:
                require_digits(matrices, f"shards[i]{name}", form.dtype, plan)
        sums = [None if p.host in lost else held[p.host].slots[p.slot] for p in stripe.checksums]
        spare = next(entry for entry in sums if entry is not None)  # Stands in for the lost ones.
        for a, rows in enumerate(_stack(stripe, packed, matrices.num_data)):
            stored = np.stack([(entry or spare)[a] for entry in sums])
            with np.errstate(over="ignore"):
                rows = (decode_values if a else decode_words)(matrices, rows, stored, plan)
            for piece in stripe.data:
                if piece.host in lost:
                    segment = packed[piece.host][a][piece.slot]
                    segment[:] = rows[piece.number, : len(segment)]
    symbols = [unpack(arrays, _counts(contents, host)) for host, arrays in enumerate(packed)]
    return [_unpack(contents, h, symbols) if h in lost else shard for h, shard in enumerate(shards)]


def _survey(stripes: Stripes, shards: Sequence[Any], replicated: Any) -> _Contents:
    """Describe the shards, and check that they have one structure and can be summed."""
    pairs, structure = jax.tree.flatten_with_path(shards[0])
    names = tuple(jax.tree_util.keystr(path) for path, _ in pairs)
    try:
        shared = tuple(map(bool, jax.tree.leaves(jax.tree.broadcast(replicated, shards[0]))))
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
    return _Contents(stripes, structure, names, shared, forms)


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


def _pack(contents: _Contents, host: int, shard: Any) -> list[np.ndarray]:
    """One host's shard as arrays with a row per segment, checked against its description."""
    stripes, symbols = contents.stripes, []
    forms = _forms(contents.structure, contents.names, host, shard)
    for i, leaf in enumerate(jax.tree.leaves(shard)):
        if (found := describe(forms[i])) != (encoded := describe(contents.forms[host][i])):
            raise InputError(
                f"shards[{host}]{contents.names[i]} is {found}, but was {encoded} when it was "
                "encoded. Pass the shards that the checksums were made from."
            )
        lifted = lift(to_host(leaf)[None], stripes.code.exact or contents.replicated[i])
        if contents.replicated[i]:
            lifted = Symbols(take_share(lifted.words, host, stripes.num_hosts))
        symbols.append(lifted)
    return pack(stripes, symbols)


def _counts(contents: _Contents, host: int) -> list[tuple[int, int | None]]:
    stripes = contents.stripes
    return [
        share_counts(form.shape, form.dtype, stripes.code.exact, stripes.num_hosts if shared else 0)
        for form, shared in zip(contents.forms[host], contents.replicated, strict=True)
    ]


def _blank(contents: _Contents, host: int) -> list[np.ndarray]:
    """Zeros in the shapes that `_pack` gives."""
    symbols = [
        Symbols(
            np.zeros((1, words), np.uint32),
            None if values is None else np.zeros((1, values), value_dtype(form.dtype, False)),
        )
        for form, (words, values) in zip(contents.forms[host], _counts(contents, host), strict=True)
    ]
    return pack(contents.stripes, symbols)


def _stack(stripe: Stripe, packed: list[list[np.ndarray]], num_data: int) -> list[np.ndarray]:
    """The stripe's segments of each packed array, padded with zeros to the longest."""
    stacks = []
    for segments in zip(*([a[p.slot] for a in packed[p.host]] for p in stripe.data), strict=True):
        rows = np.zeros((num_data, max(map(len, segments))), segments[0].dtype)
        for row, segment in zip(rows, segments, strict=False):
            row[: len(segment)] = segment
        stacks.append(rows)
    return stacks


def _unpack(contents: _Contents, host: int, symbols: list[list[Symbols]]) -> Any:
    """One host's shard. Its replicated leaves are put together from every host's symbols."""
    leaves = []
    for i, form in enumerate(contents.forms[host]):
        own = symbols[host][i]
        if contents.replicated[i]:
            words = np.hstack([shares[i].words for shares in symbols])[0]
        elif own.values is None:
            words = own.words[0]
        else:
            words = to_words(lower(own, form.shape, form.dtype))
        leaves.append(from_host(words, form))
    return contents.structure.unflatten(leaves)
