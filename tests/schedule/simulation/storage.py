"""The directory and the snapshots. What they hold of a save is each rank's token."""

import types
from typing import NamedTuple

from msgspec.structs import replace
from schedule.simulation.scenario import State

from perturbax.catalog import History, Listing
from perturbax.formats import Generation, Record, Stamp
from perturbax.recovery._judge import list_options

_REASONS = "other", "automatic", "interval", "forced"
_NO_LOSS = types.SimpleNamespace(lost_bytes=0, needs_decoding=False)


class Patch(NamedTuple):
    """One rank's. It turns `references` into `state`, and anything else into garbage."""

    references: State | None
    state: State


class Snapshot(NamedTuple):
    """As much of a `Remains` as recovery's choice needs."""

    generation: Generation
    stamp: Stamp
    states: list[State]
    knows_every_rank: bool = True
    loss: object = _NO_LOSS


class Storage:
    def __init__(self, scenario):
        self._scenario, self._num_claims = scenario, 0
        self.history = History(Listing(frozenset()), {})
        self.snapshots = []
        self._parts = {}  # By name: each rank's state or patch.

    def claim(self):
        self._num_claims += 1
        return f"{self._num_claims:06d}-00000000"

    def commit_full(self, name, plan, stamp, states):
        history = self.history
        aside = {x: stamp.time for x in history.records if x.step > plan.follows and x < name}
        # It takes the place of these.
        old = [x for n, x in history.records.items() if n.step == name.step and not n.is_patch]
        self._commit(
            name,
            states,
            stamp=stamp,
            follows=plan.follows,
            exact=True,
            reason=max([plan.reason, *(x.reason for x in old)], key=_REASONS.index),
            is_final=plan.is_final or any(x.is_final for x in old),
            has_keep=self._scenario.keep != "auto",
            aside=tuple((aside | history.aside).items()),
            content=repr(states[0]),
        )

    def commit_patch(self, name, plan, stamp, patches):
        fields = {"follows": plan.follows, "parent": plan.parent, "coding": "token"}
        self._commit(name, patches, stamp=stamp, exact=self._scenario.is_lossless, **fields)

    def amend(self, news):
        record = self.history.records[news.name]
        stamp = replace(record.stamp, measured=news.metrics or record.stamp.measured)
        record = replace(record, stamp=stamp, is_final=record.is_final or news.is_final)
        self._set(self.history.records | {news.name: record})

    def clean_up(self, spared, verdicts):
        history = self.history
        kept = {name for name, verdict in verdicts.items() if verdict.stays}
        kept |= {name for name, chain in history.chains.items() if chain[0].name in spared}
        self._set({name: x for name, x in history.records.items() if name in kept})

    def options(self):
        return list(list_options(self.history, self.snapshots, ()))

    def read(self, option):
        """Each rank's state; None where it is garbage."""
        return option.remains.states if option.remains else self.replay(option.chain)

    def replay(self, chain):
        states = self._parts[chain[0].name]
        for record in chain[1:]:
            pairs = zip(states, self._parts[record.name], strict=True)
            states = [x.state if state and x.references is state else None for state, x in pairs]
        return states

    def _commit(self, name, parts, **fields):
        self._parts[name] = parts
        record = Record(name=name, num_ranks=len(parts), size=0, extras=None, **fields)
        self._set(dict(sorted((self.history.records | {name: record}).items())))

    def _set(self, records):
        self.history = History(self.history.listing, records)
