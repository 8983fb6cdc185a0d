"""What a directory holds and what is wrong with it, without a template or a device."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from perturbax.durable import _keys
from perturbax.durable._catalog import Catalog
from perturbax.durable._misplaced import check_not_misplaced
from perturbax.durable._origin import Origin, find_origin
from perturbax.durable._saves import Save, list_saves
from perturbax.durable._stored import Stored
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import Record
from perturbax.storage import in_parallel


@dataclasses.dataclass(frozen=True)
class ChainInfo:
    step: int
    intact: bool
    num_leaves: int
    state_bytes: int
    full_bytes: int
    num_patches: int
    patch_bytes: int
    reaches: int | None  # The last step that the chain restores, up to its first damage.
    ever_approximate: bool
    reaches_exactly: int | None  # As `reaches`, with patches that keep every bit and no others.


@dataclasses.dataclass(frozen=True)
class DirectoryInfo:
    chains: list[ChainInfo]  # Newest first.
    exact_step: int | None
    approximate_step: int | None  # If patches reach further than that.
    damage: list[str]
    plain_steps: list[int]  # Checkpoints that plain Orbax wrote. They have no digests to check.
    aside_steps: list[int]  # What rollbacks have set aside. These are not checked either.
    runs_below: list[str]  # If it holds nothing itself: its folders that hold a run.
    saves: list[Save]  # As `history` gives them, with those that are set aside.
    damaged_steps: list[int]  # Those that damage puts out of reach.


def inspect_directory(directory: str | os.PathLike, *, quick: bool = False) -> DirectoryInfo:
    """Check every byte; or, if `quick`, the metadata and the sizes of the rest."""
    try:
        origin = find_origin(directory)
        store = origin.catalog.store
        if store.can_move and not os.path.isdir(store.root):
            raise InputError(f"{store.root} is not a directory. Pass the one given to `Manager`.")
        history = origin.history()
        damage = list(history.damage)
        longest = {c[0].name: c for name, c in history.chains.items() if name not in history.aside}
        chains = [_inspect(origin, longest[full.name], quick, damage) for full in history.fulls]
        below = [] if chains or damage or history.plain else check_not_misplaced(store)
        saves = list_saves(origin, history)
    except OSError as error:
        raise StorageError(f"Could not read {directory}: {error}.") from error
    # A chain goes on while the next one's full checkpoint is written, so it may reach further.
    exact = max((x.reaches_exactly for x in chains if x.reaches_exactly is not None), default=None)
    further = max((x.reaches for x in chains if x.reaches is not None), default=None)
    further = None if further == exact else further
    plain, aside = [x.step for x in history.plain], sorted({x.step for x in history.aside})
    lost = [
        record.name.step
        for full, chain in zip(history.fulls, chains, strict=True)
        for record in longest[full.name]
        if chain.reaches is None or record.name.step > chain.reaches
    ]
    return DirectoryInfo(chains, exact, further, damage, plain, aside, below, saves, sorted(lost))


def _inspect(origin: Origin, chain: Sequence[Record], quick: bool, damage: list[str]) -> ChainInfo:
    catalog = origin.catalog
    saves = [Stored(catalog.store, entry) for entry in origin.route(chain).entries]
    found = [_find_damage(catalog, *pair, quick) for pair in zip(chain, saves, strict=True)]
    for record, lines in zip(chain, found, strict=True):
        if lines and origin.has(record.name):
            damage += lines  # Or else a writer has just removed it.
    num_sound = next((n for n, lines in enumerate(found) if lines), len(chain))
    exact = list(itertools.takewhile(lambda record: record.exact, chain[:num_sound]))
    try:
        leaves = saves[0].full_index().schema.leaves
    except DamageError:
        leaves = ()
    return ChainInfo(
        step=chain[0].name.step,
        intact=num_sound > 0,
        num_leaves=len(leaves),
        state_bytes=sum(leaf.nbytes for leaf in leaves),
        full_bytes=chain[0].size,
        num_patches=len(chain) - 1,
        patch_bytes=sum(record.size for record in chain[1:]),
        reaches=chain[num_sound - 1].name.step if num_sound else None,
        ever_approximate=chain[0].stamp.ever_approximate,
        reaches_exactly=exact[-1].name.step if exact else None,
    )


def _find_damage(catalog: Catalog, record: Record, stored: Stored, quick: bool) -> list[str]:
    lines: list[str] = []
    check = functools.partial(stored.check, quick=quick)

    def attempt(call: Callable[..., Any], items: Iterable[Any]) -> list[Any]:
        """The results of the calls that meet no damage."""

        def run(item: Any) -> Any:
            try:
                return call(item)
            except DamageError as error:
                lines.append(str(error))

        return [x for x in in_parallel(run, items, width=8) if x is not None]

    ranks = range(record.num_ranks)
    attempt(catalog.extras, [record])
    if record.version == 1:
        files = [x for some in attempt(lambda s: s.format1_files, [stored]) for x in some]
    elif record.name.is_patch:
        files = attempt(functools.partial(stored.check_patch, quick=quick), ranks)
    else:
        indices = attempt(Stored.full_index, [stored])
        files = [x for index in indices for x in index.files]
        # A checkpoint that was copied out of its run has no record to say how many ranks wrote it.
        ranks = range(indices[0].schema.num_ranks) if indices else ranks
        files += [
            pack._replace(path=_keys.rank_part(record.name, index.rank) + pack.path)
            for index in attempt(stored.rank_index, ranks)
            for pack in index.packs
        ]
    attempt(check, files)
    return sorted(lines)
