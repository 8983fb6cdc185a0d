"""Recovery: all ranks choose one source, read it, and try the next if any finds damage."""

import dataclasses
from collections.abc import Sequence

import jax

from perturbax.errors import DamageError, InputError, StorageError
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.runtime._choice import Option, choose, list_options
from perturbax.runtime._report import Report
from perturbax.storage import _read
from perturbax.storage._build import build, wanted_boxes
from perturbax.storage._catalog import Catalog, History
from perturbax.storage._orbax import leaf_names
from perturbax.storage._peers import Peers
from perturbax.storage._plain import Plain, read_plain
from perturbax.storage._salvage import Remains, Stock, salvage
from perturbax.storage._schema import Pieces, StoredLeaf, check_template

_MOST_RETRIES = 20  # For a directory that a live writer keeps changing under us.


@dataclasses.dataclass(frozen=True)
class Request:
    template: PyTree
    leaves: Sequence[Leaf]
    approximate: bool
    patch_every: int
    step: int | None

    def build(self, stored: Sequence[StoredLeaf], pieces: Sequence[Pieces]) -> PyTree:
        templates, treedef = jax.tree.flatten(self.template)
        return treedef.unflatten(map(build, templates, self.leaves, stored, pieces))


@dataclasses.dataclass(frozen=True)
class Recovered:
    state: PyTree
    report: Report
    damage: list[str]  # What was passed over on the way.
    remains: Remains | None = None  # The snapshots that it came from.


def recover(
    catalog: Catalog, peers: Peers, stock: Stock | None, request: Request
) -> Recovered | None:
    """The best state within reach, or None if none was ever committed."""
    damage = list(stock.damage) if stock else []
    skip: set[str] = set()
    retries = 0
    while retries < _MOST_RETRIES:
        history = catalog.history(skip)
        remains = [r for r in stock.remains if str(r.generation) not in skip] if stock else []
        options = [
            o for o in list_options(history.chains, remains) if o.exact or request.approximate
        ]
        option = choose([o for o in options if request.step in (None, o.step)], request.patch_every)
        view = option and [option.source, option.age, [str(c.name) for c in option.chain]]
        plain = _choose_plain(catalog, history, option, request.step, skip)
        views = peers.gather([[view, str(plain)], history.damage], "look for checkpoints")
        if any(other[0] != views[0][0] for other in views):
            retries += 1
            continue
        found = list(dict.fromkeys(damage + views[0][1]))
        if plain:
            try:
                return _adopt(plain, history, peers, request, found)
            except (InputError, DamageError) as error:
                if option is None:
                    raise
                skip.add(str(plain))  # It is of something else, such as exported weights.
                damage += [str(error)] if isinstance(error, DamageError) else []
                continue
        if option is None:
            _explain_nothing(catalog, request, options, history.plain, found)
            return None
        stored = _stored_leaves(catalog, option, request.leaves)
        pieces, problems = _load(catalog, peers, option, request.leaves)
        problems = [item for some in peers.gather(problems, "read its shards") for item in some]
        if not problems:
            report = _report(option, stock, stored, peers)
            return Recovered(request.build(stored, pieces), report, found, option.remains)
        for name, message in problems:
            if not name:
                raise StorageError(message)
            skip.add(name)
            damage += [message] if message else []
    raise StorageError(
        f"The ranks do not see the same checkpoints in {catalog.root}. It must be one directory "
        "that all hosts share."
    )


def _choose_plain(
    catalog: Catalog, history: History, option: Option | None, step: int | None, skip: set[str]
) -> Plain | None:
    """A checkpoint of plain Orbax's, if it was asked for or the run has gone on without us."""
    found = [each for each in history.plain if str(each) not in skip]
    if step is not None:
        return None if option else next((each for each in found if each.step == step), None)
    ours = option.step if option else max((name.step for name in catalog.names()), default=-1)
    passed = history.chains[0][0].record["plain_steps"] if history.chains else []
    return max((x for x in found if x.step > ours and x.step not in passed), default=None)


def _adopt(
    plain: Plain, history: History, peers: Peers, request: Request, damage: list[str]
) -> Recovered:
    wanted = [wanted_boxes(leaf, peers.rank) for leaf in request.leaves]
    parts, problem = ([], []), None
    try:
        parts = read_plain(plain, request.leaves, leaf_names(request.template), wanted)
    except DamageError as error:  # Unlike a wrong template, one rank alone may meet it.
        problem = str(error)
    peers.raise_any(DamageError, problem, "read its shards")
    ever = any(chain[0].record["ever_approximate"] for chain in history.chains)
    return Recovered(
        request.build(*parts), Report(plain.step, "full", ever_approximate=ever), damage
    )


def _explain_nothing(
    catalog: Catalog, request: Request, options: list[Option], plain: list[Plain], damage: list[str]
) -> None:
    if damage and not (options and request.step is not None):
        raise DamageError(
            f"Nothing in {catalog.root} can be restored: {'; '.join(damage)}. Put the files back "
            "from a backup, or use a new directory to start again."
        )
    if request.step is not None:
        known = sorted({each.step for each in (*options, *plain)})
        steps = ", ".join(map(str, known)) or "none"
        raise InputError(
            f"Step {request.step} cannot be restored from {catalog.root}. Steps that can: {steps}."
            + ("" if request.approximate else " Patches count only with a policy and exact=False.")
            + (f" Damage found: {'; '.join(damage)}." if damage else "")
        )


def _stored_leaves(catalog: Catalog, option: Option, template: Sequence[Leaf]) -> list[StoredLeaf]:
    stored = []
    if option.chain:
        stored = _read.stored_leaves(option.chain)
        check_template(template, stored, catalog.folder(option.chain[0].name))
    if option.remains:
        stored = option.remains.placement.leaves
        check_template(template, stored, f"the snapshot of step {option.step}")
    return stored


def _load(
    catalog: Catalog, peers: Peers, option: Option, leaves: Sequence[Leaf]
) -> tuple[list[Pieces], list[tuple[str, str]]]:
    """This rank's pieces, and its problems: what to skip (or nothing, to give up) and why."""
    pieces: list[Pieces] = [{} for _ in leaves]
    wanted = [wanted_boxes(leaf, peers.rank) for leaf in leaves]
    if option.remains:
        everyone = [[wanted_boxes(leaf, rank) for leaf in leaves] for rank in range(peers.size)]
        pieces, wanted, damage = salvage(option.remains, peers, everyone)
        if damage:
            return [], [(str(option.remains.generation), line) for line in damage]
    if not option.chain:
        return pieces, []
    try:
        _read.check_files(catalog, option.chain[peers.rank :: peers.size])
        return list(map(_read.fill, pieces, wanted, _read.read(catalog, option.chain, wanted))), []
    except _read.BadCommitError as error:
        # A live writer removes the record first, so with it gone this is no damage.
        return [], [(str(error.name), str(error) if catalog.file(error.name).exists() else "")]
    except (OSError, StorageError) as error:
        return [], [("", f"Rank {peers.rank} could not read step {option.step}: {error}")]


def _report(option: Option, stock: Stock | None, stored: list[StoredLeaf], peers: Peers) -> Report:
    remains = option.remains
    record = remains.header if remains else option.chain[-1].record
    lost_hosts: tuple[str, ...] = ()
    if remains:
        lost_hosts = remains.lost_hosts
    elif stock and stock.remains:  # The fullest generation: a torn one also lacks the living.
        lost_hosts = min((some.lost_hosts for some in stock.remains), key=len)
    elif stock:
        lost_hosts = tuple(option.chain[0].record["hosts"])
    lost_fraction, stale_steps = 0.0, 0
    if remains and option.chain:
        lost = remains.placement.survey(remains.servers)[1]
        lost_fraction = sum(map(remains.placement.nbytes, lost)) / sum(x.nbytes() for x in stored)
        stale_steps = option.step - option.chain[-1].name.step
    extras = tuple(record["extras"])
    return Report(
        option.step,
        option.source,
        lost_hosts,
        lost_fraction,
        stale_steps,
        ever_approximate=record["ever_approximate"] or not option.exact,
        extra=extras[peers.rank] if len(extras) == peers.size else None,
        extras=extras,
    )
