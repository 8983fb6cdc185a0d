"""What a directory holds and what is wrong with it, without a template or a device."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from perturbax.durable import _keys
from perturbax.durable._catalog import Catalog
from perturbax.durable._history import read_history
from perturbax.durable._misplaced import check_not_misplaced
from perturbax.durable._read import Route
from perturbax.durable._stored import Stored
from perturbax.durable.stores import in_parallel, open_store
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import Record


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


@dataclasses.dataclass(frozen=True)
class DirectoryInfo:
    chains: list[ChainInfo]  # Newest first.
    exact_step: int | None
    approximate_step: int | None  # If patches reach further than the full checkpoint.
    damage: list[str]
    plain_steps: list[int]  # Checkpoints that plain Orbax wrote. They have no digests to check.
    aside_steps: list[int]  # What rollbacks have set aside. These are not checked either.
    runs_below: list[str]  # If it holds nothing itself: its folders that hold a run.


def inspect_directory(directory: str | os.PathLike, *, quick: bool = False) -> DirectoryInfo:
    """Check every byte; or, if `quick`, the metadata and the sizes of the rest."""
    catalog = Catalog(store := open_store(directory))
    if store.can_move and not os.path.isdir(store.root):
        raise InputError(f"{store.root} is not a directory. Pass the one given to `Manager`.")
    try:
        history = read_history(catalog)
        damage = list(history.damage)
        longest = {c[0].name: c for name, c in history.chains.items() if name not in history.aside}
        chains = [_inspect(catalog, longest[full.name], quick, damage) for full in history.fulls]
        below = [] if chains or damage or history.plain else check_not_misplaced(store)
    except OSError as error:
        raise StorageError(f"Could not read {store.root}: {error}.") from error
    best = next((chain for chain in chains if chain.intact), None)
    further = best.reaches if best and best.reaches != best.step else None
    plain, aside = [x.step for x in history.plain], sorted({x.step for x in history.aside})
    return DirectoryInfo(chains, best and best.step, further, damage, plain, aside, below)


def _inspect(
    catalog: Catalog, chain: Sequence[Record], quick: bool, damage: list[str]
) -> ChainInfo:
    saves = [Stored(catalog.store, entry) for entry in Route.of(catalog.store, chain).entries]
    found = [_find_damage(catalog, *pair, quick) for pair in zip(chain, saves, strict=True)]
    for record, lines in zip(chain, found, strict=True):
        if lines and catalog.store.read(_keys.record(record.name), 0, 1) is not None:
            damage += lines  # Or else a writer has just removed it.
    num_sound = next((n for n, lines in enumerate(found) if lines), len(chain))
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
        files = [x for index in attempt(Stored.full_index, [stored]) for x in index.files]
        files += [
            pack._replace(path=_keys.rank_part(record.name, index.rank) + pack.path)
            for index in attempt(stored.rank_index, ranks)
            for pack in index.packs
        ]
    attempt(check, files)
    return sorted(lines)
