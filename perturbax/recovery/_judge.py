"""Rank 0's side of a recovery: choosing a source, and saying what it passed over."""

import dataclasses
import logging
import shlex
from collections.abc import Collection, Iterator, Sequence

from perturbax.catalog import (
    History,
    Origin,
    check_not_misplaced,
    check_nothing_like_a_step,
    find_named_otherwise,
    find_tail,
    route_to,
    run_above,
)
from perturbax.errors import DIVERGED_STATUS, DamageError, GivenUpError, InputError, StorageError
from perturbax.formats import Name, Record, Stamp, Trouble
from perturbax.recovery._decision import Decision, RestoreRequest, Source, Ticket
from perturbax.saves import Fault, Plain, read_extras, read_notes
from perturbax.snapshots import Remains, Stock

_log = logging.getLogger("perturbax")
_LEVELS = {"full": "full", "patches": "patch"}  # By source. All others are snapshots.


@dataclasses.dataclass(frozen=True)
class Option:
    """One way to get a state."""

    source: Source
    step: int
    age: tuple[str, int, int]  # Sorts later for a later save, whatever its step.
    chain: Sequence[Record]  # What is read from durable storage.
    remains: Remains | None = None
    is_aside: bool = False

    @property
    def stamp(self) -> Stamp:
        return (self.remains or self.chain[-1]).stamp

    @property
    def exact(self) -> bool:
        return self.source != "partial" and all(record.exact for record in self.chain)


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
        if self._origin.only:
            return False
        if isinstance(error, DamageError):
            self.history = self._origin.history()
            if plain not in self.history.plain:  # Its writer has just removed it.
                return True
            self._damage.append(str(error))
        elif plain.is_numbered:  # Any other may well be of something else: exported weights, say.
            self._misfits.append(f"Passed over step {plain.step} of plain Orbax's. {error}")
        self._skip.add(plain)
        has_older = any(each not in self._skip for each in self.history.plain)
        return decision.has_fallback or (has_older and isinstance(error, DamageError))

    def hear(self, faults: Sequence[tuple[int, Fault]]) -> None:
        """Take in what ranks found wrong, and look at the directory again."""
        self.history = history = self._origin.history()
        for rank, (name, message, missing) in faults:
            copies = {plain for plain, record in history.copies.items() if record.name == name}
            # A live writer removes the record first, so with it gone this is no damage.
            if not (name in history.records or copies) or name in self._skip:
                continue
            if missing and self._catalog.store.read(missing, 0, 1) is not None:
                if rank == 0:  # A writer has just moved it.
                    continue
                raise StorageError(
                    f"Rank {rank} does not see the files that rank 0 does in "
                    f"{self._catalog.where()}. It must be one directory that all hosts share."
                )
            self._skip |= {name, *copies}
            self._damage.append(message)

    def decide(self, stock: Stock | None) -> Decision:
        request, history = self._request, self.history
        everything = list(list_options(history, stock.remains if stock else [], self._skip))  # type: ignore
        options = [option for option in everything if option.exact or request.approximate]
        newest = choose(options, request.patch_every, None)
        trouble = self._find_verdict(everything, newest)
        sound = options if request.step is not None else self._sound(options, trouble)
        option = choose(sound, request.patch_every, request.step)
        is_held_back = request.step is None and option is not newest
        damage = [*(stock.damage if stock else []), *self._damage, *history.damage]
        plain = None if trouble else self._choose_plain(option)
        if (trouble or is_held_back) and not (option or plain):
            plain = max((x for x in history.plain if x not in self._skip), default=None)
        if plain and plain in history.copies:
            record = history.copies[plain]
            decision = self._describe(Option("full", plain.step, ("", 0, -1), [record]), stock)
        elif plain:
            ever = any(record.stamp.ever_approximate for record in history.fulls)
            stamp = Stamp(plain.step, 0.0, ever)
            decision = Decision(source="full", stamp=stamp, plain=plain, has_fallback=bool(option))
            try:
                extras, unread = read_extras(self._catalog.store, plain)
            except DamageError as error:
                if not self.pass_over(decision, error):
                    raise
                return self.decide(stock)
            decision.extras, decision.num_ranks = tuple(extras), len(extras)
            decision.cautions = [] if plain.is_file else self._cautions_on_plain(plain, unread)
        elif option is None:
            may_start_again = is_held_back and not (damage or request.is_load)
            cautions = [] if may_start_again else self._explain_nothing(options, damage)
            decision = Decision(source="fresh", stamp=Stamp(0, 0.0, False), cautions=cautions)
        else:
            try:
                decision = self._describe(option, stock)
            except DamageError as error:  # In its file of extras.
                self.hear([(0, Fault(option.chain[-1].name, str(error)))])
                return self.decide(stock)
            others = everything if len(sound) == len(options) else []
            decision.cautions = self._cautions(option, others, stock) + self._misfits
            if not (request.is_load or damage):
                self._look_ahead(decision, option, everything)
            if is_held_back or trouble:
                decision.tail = None
        if decision.stamp.is_suspect:
            _log.warning(
                "Step %d was saved while the watched metric was high.", decision.stamp.step
            )
        if is_held_back and newest and not trouble:
            message = "Passed over step %d, which was saved while the watched metric was high."
            _log.warning(message, newest.step)
        if request.step is not None or is_held_back:
            decision.reached = newest.step if newest else -1
        decision.reached = max(decision.reached, decision.stamp.step)
        decision.healing, decision.is_healing = history.healing, bool(trouble)
        decision.is_chosen, decision.has_ended = request.step is not None, history.has_ended
        for each in sorted((x for x in everything if not x.is_aside), key=lambda x: x.age):
            decision.last_steps[_LEVELS.get(each.source, "snapshot")] = each.step
        if plain and plain.step > decision.last_steps.get("full", -1):
            decision.last_steps["full"] = plain.step
        decision.damage = list(dict.fromkeys(damage))
        return decision

    def _find_verdict(self, options: list[Option], newest: Option | None) -> Trouble | None:
        """The run's, if no job has acted on it yet, and Orbax has not gone on without us."""
        trouble, limit = self.history.healing.trouble, self._request.max_rollbacks
        if trouble is None or self._request.step is not None:
            return None
        if any(trouble.is_over_with(x.age[0], x.stamp) for x in options):
            return None
        if (plain := self._choose_plain(newest)) and plain.step > trouble.suspects[1]:
            return None
        if limit is not None and trouble.tries > limit:
            advice = describe_giving_up(trouble, limit, self._catalog.where())
            raise GivenUpError(f"{trouble.cause} {advice}")
        return trouble

    def _sound(self, options: list[Option], trouble: Trouble | None) -> list[Option]:
        """Those that are above suspicion. A reader may still take a finished job's last step."""
        is_result = lambda x: self._request.is_load and x.chain and x.chain[-1].is_final  # noqa: E731
        options = [x for x in options if not x.stamp.is_suspect or is_result(x)]
        if trouble is None:
            return options
        # A replay proves something only from the very bits.
        options = [x for x in options if not x.is_aside and (x.exact or not trouble.tries)]
        if early := [x for x in options if x.step <= trouble.back_to]:
            return early
        late = (x for x in options if not x.stamp.is_suspect)
        return sorted(late, key=lambda x: x.step)[:1]

    def _look_ahead(self, decision: Decision, option: Option, everything: list[Option]) -> None:
        """Add what a job needs in order to go on saving."""
        request, history = self._request, self.history
        decision.num_silent = sum(epoch > option.age[0] for epoch in history.listing.epochs)
        chain = option.chain or chain_before(everything, option.step, option.age)
        if newest := next((x for x in history.fulls if x.name.step <= option.step), None):
            decision.last_full = newest.stamp.step, newest.stamp.time
        if chain and request.has_policy and request.step is None:
            decision.tail = find_tail(self._catalog.store, history, chain)

    def _choose_plain(self, option: Option | None) -> Plain | None:
        """A checkpoint of plain Orbax's, if it was asked for or the run has gone on without us."""
        history, step = self.history, self._request.step
        found = [each for each in history.plain if each not in self._skip]
        if step is not None:
            return None if option else next((each for each in found if each.step == step), None)
        live = (name.step for name in history.chains if name not in history.aside)
        ours = option.step if option else max(live, default=-1)
        new = (x for x in found if x.step not in self._passed)
        return max((x for x in new if x.step > ours or self._replaces(x, option)), default=None)

    def _replaces(self, plain: Plain, option: Option | None) -> bool:
        """Whether Orbax, which sees no patch or snapshot, has gone on from a checkpoint since."""
        fulls = self.history.fulls
        if not (option and fulls and plain.step > fulls[0].name.step) or plain.is_file:
            return False
        time, _ = read_notes(self._catalog.store, plain)
        return time is not None and time > option.stamp.time

    @property
    def _passed(self) -> Sequence[int]:
        """The steps of Orbax's that were there when the run last saved in full."""
        return self.history.fulls[0].plain_steps if self.history.fulls else ()

    def _describe(self, option: Option, stock: Stock | None) -> Decision:
        remains, chain = option.remains, option.chain
        decision = Decision(source=option.source, stamp=option.stamp)
        decision.exact = option.exact
        decision.route = route_to(self.history, chain) if chain else None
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
        if wants_truth and option.stamp.ever_approximate:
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

    def _cautions_on_plain(self, plain: Plain, unread: list[str]) -> list[str]:
        store, cautions = self._catalog.store, []
        if run := run_above(store):
            cautions.append(
                f"{store.root} is read as plain Orbax's: without digests, patches or `extra`. It "
                f"is a part of the run in {run}: give the Manager that."
            )
        if other := plain.folder and find_named_otherwise(store, plain, self._passed):
            cautions.append(
                f"Loaded {plain.where(store)}, but {other} is named another way, and may be what "
                "you want. Pass a checkpoint's own path to `load` to choose."
            )
        if unread and not self._request.is_copy:
            cautions.append(
                f"Of {plain.where(store)}, the items {unread} were not read: they are neither "
                "pytrees nor JSON. Load them with the handlers that wrote them."
            )
        return cautions

    def _explain_nothing(self, options: list[Option], damage: list[str]) -> list[str]:
        """Raise, unless it is right to start afresh. Returns what may speak against that."""
        request, where, found = (
            self._request,
            self._catalog.where(),
            "; ".join(dict.fromkeys(damage)),
        )
        plain = [each for each in self.history.plain if each not in self._skip]
        steps = ", ".join(map(str, sorted({x.step for x in (*options, *plain)})))
        if request.step is not None and (steps or not damage):
            is_patch = any(name.step == request.step for name in self.history.chains)
            if not steps and request.is_load:
                raise self._nothing_to_load()
            if not steps:
                check_not_misplaced(self._catalog.store)
            needs = "exact=False" if request.is_load else "a policy and exact=False"
            is_damaged = request.is_load and any(x.step == request.step for x in self._skip)
            message = f"Step {request.step} cannot be restored from {where}. Steps that can: "
            message += f"{steps or 'none'}."
            if is_patch and not request.approximate:
                message += f" Patches count only with {needs}."
            if damage:
                message += f" Damage found: {found}."
            raise (DamageError if is_damaged else InputError)(message)
        if damage or self.history.chains:
            aside = (
                f" With `step`, these that were set aside still load: {steps}." if options else ""
            )
            raise DamageError(
                f"Nothing in {where} can be restored: {found or 'no full checkpoint is left'}. Put "
                f"the files back from a backup, or use a new directory to start again.{aside}"
            )
        below = check_not_misplaced(self._catalog.store)
        weights = check_nothing_like_a_step(self._catalog.store)
        if request.is_load:
            raise self._nothing_to_load()
        cautions = [
            f"Starting afresh in {where}, but {root} holds a run. To go on with it, give the "
            "Manager that directory."
            for root in below[:3]
        ]
        if weights:
            cautions.append(
                f"Starting afresh in {where}, which holds {weights[0]}. To start from that, "
                "`px.load` it in `init`, and keep it outside the run."
            )
        if removed := self.history.removed:
            cautions.append(
                f"Starting afresh in {where}, whose steps have been removed. If that is a mistake, "
                f"stop this job and put back {self._catalog.where(removed[-1].folder)}."
            )
        return cautions

    def _nothing_to_load(self) -> InputError:
        runs = check_not_misplaced(self._catalog.store)[:3]
        advice = f"Pass a run in it: {', '.join(runs)}" if runs else "Check the path"
        return InputError(f"Nothing was saved in {self._catalog.where()}. {advice}.")


def describe_giving_up(trouble: Trouble, limit: int, where: str) -> str:
    return (
        f"With max_rollbacks={limit} used up, the job ends with status {DIVERGED_STATUS}, and "
        "sound checkpoints stay. Mend the cause, such as a learning rate that is too high, or an "
        "iterator that gives a skipped batch again, "
        f"and run `perturbax rewind {shlex.quote(where)} --to {max(trouble.suspects[0] - 1, 0)} "
        "--clear-skips`; or raise `max_rollbacks`."
    )


def list_options(
    history: History, remains: Sequence[Remains], skip: Collection[Name]
) -> Iterator[Option]:
    """Every state within reach without the saves in `skip`. Snapshots of a save sort after it."""
    live = []
    for name, chain in history.chains.items():
        if not any(record.name in skip for record in chain):
            source, age = "patches" if name.is_patch else "full", (name.epoch, name.serial, -1)
            yield (option := Option(source, name.step, age, chain, None, name in history.aside))
            live += [] if option.is_aside else [option]
    for some in remains:
        g, step = some.generation, some.stamp.step
        age = g.epoch, g.serial, g.retake
        if not some.knows_every_rank or _is_abandoned(some, history):
            continue
        if not some.loss.lost_bytes:
            yield Option("checksums" if some.loss.needs_decoding else "local", step, age, (), some)
        # What replaces the lost shards must be from this generation's past.
        elif past := chain_before(live, step, age):
            yield Option("partial", step, age, past, some)


def chain_before(options: Sequence[Option], step: int, age: tuple) -> Sequence[Record]:
    """The newest live chain of a snapshot's past, if any."""
    live = (x for x in reversed(options) if not (x.remains or x.is_aside))
    return next((x.chain for x in live if x.step <= step and x.age < age), ())


def choose(options: Sequence[Option], patch_every: int | None, step: int | None) -> Option | None:
    """The newest option, or an exact one that is at most a patch interval older.

    What is set aside counts only if its `step` is asked for, and no live save has that step.
    Without `patch_every`, it may be older by what the newest option's rounding is likely to cost: a
    quarter of the steps before its last patch.
    """
    options = [option for option in options if step in (None, option.step)]
    options = [x for x in options if not x.is_aside] or (options if step is not None else [])
    if not options:
        return None
    newest = max(options, key=lambda option: option.age)
    if patch_every is None:
        steps = [record.name.step for record in newest.chain[-2:]]
        patch_every = (steps[-1] - steps[0]) // 4 if steps else 0
    close = [o for o in options if o.exact and 0 <= newest.step - o.step <= patch_every]
    return max(close, key=lambda option: option.age, default=newest)


def _is_abandoned(remains: Remains, history: History) -> bool:
    """By a later save; or, as a patch is, with the checkpoint before it that someone removed."""
    g = remains.generation
    live = [record for name, record in history.records.items() if name not in history.aside]
    live += history.removed
    root = max((r.name for r in live if r.name[:2] <= g[:2]), default=None)
    while root and root in history.records and (parent := history.records[root].parent):
        root = parent
    if any(record.name == root for record in history.removed):
        return True
    return any(
        r.follows < remains.stamp.step or (r.name.epoch > g.epoch and not r.name.is_patch)
        for r in live
        if r.name[:2] > g[:2]
    )
