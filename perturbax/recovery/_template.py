"""Reading for a template: which stored values it needs, and the state that they make."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from perturbax.cluster import Peers
from perturbax.errors import InputError
from perturbax.formats import (
    Allow,
    Match,
    Schema,
    StoredLeaf,
    Wanted,
    find_hidden_keys,
    find_renamed,
    match_template,
    pair_leaves,
)
from perturbax.layout.boxes import Box, Pieces, assemble, box_shape
from perturbax.layout.leaves import Leaf, PyTree, describe, is_abstract
from perturbax.layout.words import is_key
from perturbax.recovery._decision import Report
from perturbax.recovery._recovery import Saved
from perturbax.recovery._sharing import Sharing
from perturbax.state import build, cast_values, lay_out


def on_devices(template: PyTree) -> PyTree:
    """`template` with the current mesh in place of the abstract one that `jax.eval_shape` gives."""

    def is_nowhere(x: Any) -> bool:
        sharding = x.sharding if isinstance(x, jax.ShapeDtypeStruct) else None
        return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)

    def place(path: Any, x: Any) -> Any:
        if not is_nowhere(x):
            return x
        if x.sharding.mesh.empty:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
        if (mesh := jax.sharding.get_mesh()).shape != x.sharding.mesh.shape:
            raise InputError(
                f"state{jax.tree_util.keystr(path)} is on an abstract mesh, which has no devices. "
                "Make this call inside `jax.set_mesh`, or give the leaf a sharding on a real mesh."
            )
        return x.update(sharding=NamedSharding(mesh, x.sharding.spec))

    needs_devices = any(map(is_nowhere, jax.tree.leaves(template)))
    return jax.tree.map_with_path(place, template) if needs_devices else template


@dataclasses.dataclass
class TemplateReader:
    """Implements `Consumer`.

    Attributes:
        boxes: For each of the template's `leaves`, the shards that this rank has.
        init: Makes a state like the template, with values for abstract leaves that are missing.
        peers: The ranks that share the reading.
        pieces: Once it has consumed a state: for each of `leaves`, the values of its `boxes`.
    """

    template: PyTree
    leaves: Sequence[Leaf]
    boxes: Wanted
    allow: Allow
    init: Callable[[], PyTree] | None = None
    peers: Peers | None = None
    match: Match = dataclasses.field(default=Match((), (), ()), init=False)
    pieces: list[Pieces] = dataclasses.field(default_factory=list, init=False)
    _stored: dict[int, StoredLeaf] = dataclasses.field(default_factory=dict, init=False)
    _sharing: Sharing | None = dataclasses.field(default=None, init=False)
    _strings: tuple[str, ...] = dataclasses.field(default=(), init=False)

    def __post_init__(self) -> None:
        # A mistake in `rename` is raised even if there turns out to be nothing to read.
        find_renamed([leaf.path for leaf in self.leaves], self.allow.rename)

    def pair(self, saved: Sequence[str]) -> Sequence[int | None]:
        return pair_leaves([leaf.path for leaf in self.leaves], saved, self.allow)

    @property
    def memory(self) -> int:
        pairs = zip(self.leaves, self.boxes, strict=True)
        return sum(math.prod(box_shape(x)) * leaf.dtype.itemsize for leaf, xs in pairs for x in xs)

    def consume(self, saved: Saved) -> None:
        self.pieces, allow, plain = [], self.allow, saved.decision.plain
        if plain and saved.decision.has_fallback and not plain.is_numbered:
            allow = allow._replace(missing=False)  # Weights that were put beside a run, say.
        hidden = find_hidden_keys(jax.tree.structure(self.template), self.leaves)
        schema = self._with_types(saved.schema) if plain else saved.schema
        match = match_template(self.leaves, hidden, schema, allow, saved.where, saved.other_items)
        self.match, self._strings = match, saved.strings
        if (lacking := self._lacking()) and self.init is None:
            names = ", ".join(f"state{self.leaves[i].path}" for i in lacking[:8])
            more = " and more" if len(lacking) > 8 else ""
            raise InputError(
                f"{saved.where} lacks {names}{more}, for which the "
                "template has no values: it is abstract, or was donated. Put arrays there, or "
                "pass `restore` a function `init=` that makes a first state."
            )
        sources = {i: j for i, j in enumerate(match.sources) if j is not None}
        self._stored = {i: schema.leaves[j] for i, j in sources.items()}
        self._sharing, boxes = self._share(saved, sources), list(self.boxes)
        for i in self._sharing.leaves if self._sharing else ():
            boxes[i] = self._sharing.to_read(i)  # type: ignore
        readers: dict[int, list[int]] = {}  # After a renaming, several leaves may read one.
        for i, j in sources.items():
            if boxes[i]:
                readers.setdefault(j, []).append(i)
        wanted: list[Sequence[Box]] = [() for _ in saved.schema.leaves]
        for j, some in readers.items():
            wanted[j] = list(dict.fromkeys(box for i in some for box in boxes[i]))
        found = saved.read(wanted)
        self.pieces = [{} for _ in self.leaves]
        for j, some in readers.items():
            for i in some:
                own = {x: assemble(x, found[j], schema.leaves[j].numbers) for x in boxes[i]}
                self.pieces[i] = own if i == some[0] else {x: own[x].copy() for x in own}
            found[j].clear()

    def finish(self, peers: Peers) -> bool:
        """Get from the other ranks what they have read for this one."""
        sharing, self._sharing = self._sharing, None
        own = sharing.signature if sharing else ""
        same = lambda found: found[0] if len(set(found)) == 1 else None  # noqa: E731
        agreed = peers.agree("compare what it has read", lambda: own, same, (str, str | None))
        if agreed == "" or (agreed and sharing and sharing.pass_on(peers, self.pieces)):
            return True
        self.peers = None
        return False

    def build(self, peers: Peers, *, keep_pieces: bool = False) -> PyTree:
        """The state. All of `peers` call it, once."""
        if self.match.cast:
            peers.together("cast its shards", self._cast)
        values, treedef = jax.tree.flatten(self.template)
        for i, value in self._initial_values().items():
            values[i] = value
        with jax.set_mesh(None):
            for i, stored in self._stored.items():
                values[i] = build(values[i], self.leaves[i], stored, self.pieces[i])
                if not keep_pieces:
                    self.pieces[i].clear()
        return treedef.unflatten(values)

    def explain(self, report: Report) -> Report:
        """`report`, with the leaves in which the state differs from the saved one."""
        return dataclasses.replace(
            report,
            missing=tuple(self.leaves[i].path for i in self.match.missing),
            unused=self.match.unused + self._strings,
            cast=tuple(self.leaves[i].path for i in self.match.cast),
        )

    def _share(self, saved: Saved, sources: dict[int, int]) -> Sharing | None:
        if self.peers is None or self.peers.size == 1 or saved.units is None:
            return None
        held = Schema.of(self.leaves, self.peers.rank, self.peers.size)
        stored = {i: j for i, j in sources.items() if j < len(saved.schema.leaves)}
        return Sharing(self.peers.rank, held, saved.schema, saved.units(), stored)

    def _with_types(self, schema: Schema) -> Schema:
        """Another program's leaves, with what the template says and that program did not save."""
        leaves = list(schema.leaves)
        for leaf, j in zip(self.leaves, self.pair([x.path for x in leaves]), strict=True):
            if j is not None:
                leaves[j] = _as_in_template(schema.leaves[j], leaf)
            elif 0 in leaf.shape:  # Orbax has no empty arrays, and nothing of them is lost.
                leaves.append(StoredLeaf.of(leaf))
        return Schema.whole(leaves)

    def _cast(self) -> None:
        for i in self.match.cast:
            leaf, pieces = self.leaves[i], self.pieces[i]
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype) if leaf.kind == "jax" else leaf.dtype
            dtype = np.dtype(dtype)
            for box, values in pieces.items():
                pieces[box] = cast_values(values, dtype, leaf.path)
                if leaf.kind == "python" and values.dtype.kind in "iu":
                    _check_not_rounded(leaf, values, pieces[box])
            types = {"dtype": dtype.name, "data_dtype": dtype.name}
            self._stored[i] = msgspec.structs.replace(StoredLeaf.of(leaf), **types)

    def _lacking(self) -> list[int]:
        """The leaves that have a value neither in the checkpoint nor in the template."""
        values = jax.tree.leaves(self.template)
        return [i for i in self.match.missing if is_abstract(values[i])]

    def _initial_values(self) -> dict[int, Any]:
        if not ((lacking := self._lacking()) and self.init):
            return {}
        first, like, values = self.init(), jax.tree.leaves(self.template), {}
        made = {
            x.path: (x, y) for x, y in zip(describe(first), jax.tree.leaves(first), strict=True)
        }
        for i in lacking:
            leaf = self.leaves[i]
            new, x = made.get(leaf.path, (None, None))
            if not new or (new.shape, new.dtype) != (leaf.shape, leaf.dtype) or is_abstract(x):
                raise InputError(
                    f"`init` makes no array like the template's state{leaf.path}, which is "
                    f"{leaf.dtype}{list(leaf.shape)} and was not saved. Make the two alike."
                )
            x = x if leaf.is_per_host else jax.device_put(x, leaf.sharding)
            values[i] = lay_out(x, like[i])
        return values


def _as_in_template(old: StoredLeaf, leaf: Leaf) -> StoredLeaf:
    """`old` as a typed key, a Python number or a weakly typed array, if `leaf` is one."""
    ours = StoredLeaf.of(leaf)
    if is_key(leaf.dtype) and (old.shape, old.dtype) == (ours.data_shape, ours.data_dtype):
        old = msgspec.structs.replace(old, shape=ours.shape, dtype=ours.dtype)
    is_python = (leaf.kind if old.dtype == ours.dtype else old.kind) == "python"
    kind = "python" if is_python else "numpy" if leaf.kind == "numpy" else "jax"
    # Only the types that Python's numbers take can be weak. A uint32 would be wrapped into one.
    can_be_weak = old.numbers in map(jax.dtypes.canonicalize_dtype, (int, float, complex))
    weak = kind == "jax" and can_be_weak and (leaf.weak or leaf.kind == "python")
    return msgspec.structs.replace(old, kind=kind, weak=weak)


def _check_not_rounded(leaf: Leaf, saved: np.ndarray, converted: np.ndarray) -> None:
    if saved.tolist() != converted.tolist():
        raise InputError(
            f"state{leaf.path} holds {saved.item()}, which a float cannot. Put an integer in the "
            "template."
        )
