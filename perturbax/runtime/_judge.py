"""Rank 0's side of a recovery: choosing a source, and saying what it passed over."""

import logging
from collections.abc import Sequence

from perturbax.durable import (
    Fault,
    History,
    Origin,
    Plain,
    Store,
    check_not_misplaced,
    find_tail,
    list_plain,
    read_extras,
    run_above,
)
from perturbax.errors import DamageError, InputError, StorageError
from perturbax.formats import Name, Stamp
from perturbax.runtime._choice import Option, chain_before, choose, list_options
from perturbax.runtime._decision import Decision, RestoreRequest, Ticket
from perturbax.snapshots import Remains, Stock

_log = logging.getLogger("perturbax")
_LEVELS = {"full": "full", "patches": "patch"}  # By source. All others are snapshots.


class Judge:
    """Remembers, from one attempt to the next, what has turned out to be of no use."""

    def __init__(self, origin: Origin, request: RestoreRequest) -> None:
        self._origin, self._catalog, self._request = origin, origin.catalog, request
        self._skip: set[Name | Plain] = set()
        self._damage: list[str] = []
        self._misfits: list[str] = []
        self.history: History = origin.history()

    def pass_over(self, decision: Decision, error: Exception) -> bool:
        """Take in that a checkpoint of plain Orbax's is of no use. Returns whether to go on."""
        plain = decision.plain
        assert plain is not None
        if isinstance(error, DamageError):
            self.history = self._origin.history()
            if plain not in self.history.plain:  # Its writer has just removed it.
                return True
            self._damage.append(str(error))
        elif plain.is_numbered:  # Any other may well be of something else: exported weights, say.
            self._misfits.append(f"Passed over step {plain.step} of plain Orbax's. {error}")
        self._skip.add(plain)
        return decision.has_fallback

    def hear(self, faults: Sequence[tuple[int, Fault]]) -> None:
        """Take in what ranks found wrong, and look at the directory again."""
        self.history = history = self._origin.history()
        for rank, (name, message, missing) in faults:
            # A live writer removes the record first, so with it gone this is no damage.
            if name not in history.records or name in self._skip:
                continue
            if missing and self._catalog.store.read(missing, 0, 1) is not None:
                if rank == 0:  # A writer has just moved it.
                    continue
                raise StorageError(
                    f"Rank {rank} does not see the files that rank 0 does in "
                    f"{self._catalog.where()}. It must be one directory that all hosts share."
                )
            self._skip.add(name)
            self._damage.append(message)

    def decide(self, stock: Stock | None) -> Decision:
        request, history = self._request, self.history
        everything = list(list_options(history, stock.remains if stock else [], self._skip))  # type: ignore
        options = [option for option in everything if option.exact or request.approximate]
        option = choose(options, request.patch_every, request.step)
        damage = [*(stock.damage if stock else []), *self._damage, *history.damage]
        if plain := self._choose_plain(option):
            ever = any(record.stamp.ever_approximate for record in history.fulls)
            stamp = Stamp(plain.step, 0.0, ever)
            decision = Decision(source="full", stamp=stamp, plain=plain, has_fallback=bool(option))
            try:
                decision.extras = tuple(read_extras(self._catalog.store, plain))
            except DamageError as error:
                if not self.pass_over(decision, error):
                    raise
                return self.decide(stock)
            decision.num_ranks = len(decision.extras)
            if run := run_above(self._catalog.store):
                decision.cautions = [
                    f"{self._catalog.where()} is read as plain Orbax's: without digests, patches "
                    f"or `extra`. It is a part of the run in {run}: give the Manager that."
                ]
            decision.cautions += _check_names(self._catalog.store, plain)
        elif option is None:
            cautions = self._explain_nothing(options, damage)
            return Decision(source="fresh", stamp=Stamp(0, 0.0, False), cautions=cautions)
        else:
            try:
                decision = self._describe(option, stock)
            except DamageError as error:  # In its file of extras.
                self.hear([(0, Fault(option.chain[-1].name, str(error)))])
                return self.decide(stock)
            decision.cautions = self._cautions(option, everything, stock) + self._misfits
            if not (request.is_load or damage):
                self._look_ahead(decision, option, everything)
        newest = choose(options, request.patch_every, None) if request.step is not None else None
        decision.reached = max(decision.stamp.step, newest.step if newest else -1)
        for each in sorted((x for x in everything if not x.is_aside), key=lambda x: x.age):
            decision.last_steps[_LEVELS.get(each.source, "snapshot")] = each.step
        if plain and plain.step > decision.last_steps.get("full", -1):
            decision.last_steps["full"] = plain.step
        decision.damage = list(dict.fromkeys(damage))
        return decision

    def _look_ahead(self, decision: Decision, option: Option, everything: list[Option]) -> None:
        """Add what a job needs in order to go on saving."""
        request, history = self._request, self.history
        decision.num_silent = sum(epoch > option.age[0] for epoch in history.listing.epochs)
        chain = option.chain or chain_before(everything, option.step, option.age)
        if chain and request.has_policy and request.step is None:
            decision.tail = find_tail(self._catalog.store, history, chain)

    def _choose_plain(self, option: Option | None) -> Plain | None:
        """A checkpoint of plain Orbax's, if it was asked for or the run has gone on without us."""
        history, step = self.history, self._request.step
        found = [each for each in history.plain if each not in self._skip]
        if step is not None:
            return None if option else next((each for each in found if each.step == step), None)
        ours = option.step if option else max((n.step for n in history.listing.names()), default=-1)
        passed = history.fulls[0].plain_steps if history.fulls else ()
        return max((x for x in found if x.step > ours and x.step not in passed), default=None)

    def _describe(self, option: Option, stock: Stock | None) -> Decision:
        remains, chain = option.remains, option.chain
        decision = Decision(source=option.source, stamp=(remains or chain[-1]).stamp)
        decision.exact = option.exact
        decision.route = self._origin.route(chain) if chain else None
        if stock and stock.remains:  # The fullest generation: a torn one also lacks the living.
            left = [remains] if remains else stock.remains
            decision.lost_hosts = min(map(self._lost_hosts, left), key=len)
        elif stock:
            decision.lost_hosts = next((r.hosts for r in reversed(chain) if r.hosts), ())
        if not (remains and stock):
            decision.num_ranks, decision.extras = (
                chain[-1].num_ranks,
                self._catalog.extras(chain[-1]),
            )
            return decision
        rule, retake = remains.placement.rule, 1 + max(x.generation.retake for x in stock.remains)
        parts = remains.generation, rule, remains.servers, remains.counters, remains.durable
        extras = tuple(remains.extras())
        decision.ticket, decision.num_ranks = Ticket(*parts, retake), len(extras)
        decision.extras = extras[:1] if len(set(extras)) == 1 else extras
        if chain:
            decision.lost_fraction = remains.loss.lost_bytes / rule.schema.nbytes
            decision.stale_steps = option.step - chain[-1].name.step
        return decision

    def _lost_hosts(self, remains: Remains) -> tuple[str, ...]:
        records, epoch = self.history.records.values(), remains.generation.epoch
        return remains.lost_hosts(
            next((r.hosts for r in records if r.name.epoch == epoch and r.hosts), ())
        )

    def _cautions(self, option: Option, everything: list[Option], stock: Stock | None) -> list[str]:
        """What the user may not expect of this choice."""
        request, where, cautions = self._request, self._catalog.where(), []
        wants_truth = (request.exact or request.is_lossless) and not request.is_load
        if wants_truth and (option.remains or option.chain[-1]).stamp.ever_approximate:
            cautions.append(
                f"Step {option.step} has the very bits that were saved, but the run had been "
                "through an approximate recovery before. `perturbax inspect` shows if an older "
                "step is from before that."
            )
        if request.step is not None:
            return cautions
        best = choose(everything, request.patch_every, None)
        if best and best.step > option.step and request.is_load:
            _log.warning(
                "Loaded step %d. Approximate patches in %s reach step %d: ask for them if they "
                "will do.",
                *(option.step, where, best.step),
            )
        elif best and best.step > option.step and not (request.approximate or request.exact):
            cautions.append(
                f"Restored step {option.step}, though patches in {where} reach step {best.step}. "
                "Pass the run's `policy` to use them, or exact=True to do without."
            )
        listing, remains = self.history.listing, option.remains
        if (
            remains
            and remains.durable
            and remains.durable > max(listing.names(), default=Name("", 0, "full", 0))
        ):
            cautions.append(
                f"Restored step {option.step} from snapshots, but {where} is older than when they "
                "were taken. If it is a backup that you want to go back to, pass its `step`."
            )
        newest = max(listing.epochs, default="")
        if stock and any(generation.epoch > newest for generation in stock.foreign):
            cautions.append(
                f"Restored step {option.step}, and passed over snapshots in `local_dir` by a job "
                f"that {where} does not know: it is an older backup, or another run."
            )
        return cautions

    def _explain_nothing(self, options: list[Option], damage: list[str]) -> list[str]:
        """Raise, unless it is right to start afresh. Returns what may speak against that."""
        request, where, found = (
            self._request,
            self._catalog.where(),
            "; ".join(dict.fromkeys(damage)),
        )
        steps = ", ".join(map(str, sorted({x.step for x in (*options, *self.history.plain)})))
        if request.step is not None and (options or not damage):
            is_patch = any(name.step == request.step for name in self.history.chains)
            if not steps and request.is_load:
                raise self._nothing_to_load()
            if not steps:
                check_not_misplaced(self._catalog.store)
            needs = "exact=False" if request.is_load else "a policy and exact=False"
            is_damaged = request.is_load and any(x.step == request.step for x in self._skip)
            raise (DamageError if is_damaged else InputError)(
                f"Step {request.step} cannot be restored from {where}. Steps that can: "
                f"{steps or 'none'}."
                + (f" Patches count only with {needs}." * (is_patch and not request.approximate))
                + (f" Damage found: {found}." if damage else "")
            )
        if damage or self.history.records:
            raise DamageError(
                f"Nothing in {where} can be restored: {found or 'no full checkpoint is left'}. Put "
                "the files back from a backup, or use a new directory to start again."
                + (f" With `step`, these that were set aside still load: {steps}." * bool(options))
            )
        if request.is_load:
            raise self._nothing_to_load()
        return [
            f"Starting afresh in {where}, but {root} holds a run. To go on with it, give the "
            "Manager that directory."
            for root in check_not_misplaced(self._catalog.store)[:3]
        ]

    def _nothing_to_load(self) -> InputError:
        if self._origin.only:
            return InputError(
                f"The job that writes to {self._catalog.where()} has just removed that "
                "checkpoint. Pass the run's folder to get the newest."
            )
        runs = check_not_misplaced(self._catalog.store)[:3]
        advice = f"Pass a run in it: {', '.join(runs)}" if runs else "Check the path"
        return InputError(f"Nothing was saved in {self._catalog.where()}. {advice}.")


def _check_names(store: Store, plain: Plain) -> list[str]:
    """Folders such as "actor_5", "critic_5" and "4" may all look like steps of one run."""
    if plain.is_numbered or not plain.folder:
        return []
    prefix = lambda step: step.folder.rstrip("/0123456789")  # noqa: E731
    others = [each for each in list_plain(store, "") if prefix(each) != prefix(plain)]
    return [
        f"Loaded {plain.where(store)}, but {other.where(store)} is named another way, and may be "
        "of something else. Pass the checkpoint's own folder to `load` to choose."
        for other in sorted(others)[-1:]
    ]
