"""What a directory holds and what is wrong with it, without a template or a device."""

import dataclasses

from etils import epath

from perturbax.errors import InputError
from perturbax.storage._catalog import Catalog, Chain
from perturbax.storage._read import find_damage, stored_leaves
from perturbax.storage._seal import absolute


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


def inspect_directory(directory: epath.PathLike, *, quick: bool = False) -> DirectoryInfo:
    """Check every byte; or, if `quick`, the metadata and the sizes of the rest."""
    catalog = Catalog(absolute(directory))
    if not catalog.root.is_dir():
        raise InputError(f"{catalog.root} is not a directory. Pass the one given to `Manager`.")
    history = catalog.history()
    damage = list(history.damage)
    chains = [_inspect_chain(catalog, chain, quick, damage) for chain in history.chains]
    best = next((chain for chain in chains if chain.intact), None)
    further = best.reaches if best and best.reaches != best.step else None
    plain = [each.step for each in history.plain]
    return DirectoryInfo(chains, best.step if best else None, further, damage, plain)


def _inspect_chain(catalog: Catalog, chain: Chain, quick: bool, damage: list[str]) -> ChainInfo:
    found = [find_damage(catalog, commit, quick=quick) for commit in chain]
    for commit, lines in zip(chain, found, strict=True):
        damage += lines if catalog.file(commit.name).exists() else []  # Else a writer removed it.
    num_sound = next((n for n, lines in enumerate(found) if lines), len(chain))
    sizes = [sum(size for size, _ in commit.record["files"].values()) for commit in chain]
    leaves = stored_leaves(chain)
    return ChainInfo(
        step=chain[0].name.step,
        intact=num_sound > 0,
        num_leaves=len(leaves),
        state_bytes=sum(leaf.nbytes() for leaf in leaves),
        full_bytes=sizes[0],
        num_patches=len(chain) - 1,
        patch_bytes=sum(sizes[1:]),
        reaches=chain[num_sound - 1].name.step if num_sound else None,
        ever_approximate=chain[0].record["ever_approximate"],
    )
