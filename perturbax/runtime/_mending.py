"""Puts the chosen copy of each disputed shard into a save. The live state is left as it is."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from perturbax.cluster import Fetch, Link, Members, Offer, coordinator_address
from perturbax.layout.boxes import Pieces, allocate, as_bytes
from perturbax.layout.words import is_key
from perturbax.runtime._capture import StateLayout
from perturbax.runtime._checksums import Family, own_shards
from perturbax.runtime._finite import has_nan
from perturbax.runtime._vote import Choice


class Mending:
    """One rank's part in one save. All ranks make the same calls.

    Args:
        sums: This rank's checksums of `values`, for each of the `families`.
    """

    def __init__(
        self,
        layout: StateLayout,
        values: Sequence[Any],
        families: Sequence[Family],
        sums: Sequence[np.ndarray],
        choices: Sequence[Choice],
    ) -> None:
        self._layout, self._values, self._choices = layout, values, choices
        self._good: dict[tuple[int, int], list[Any]] = {}  # This rank's devices, by leaf and shard.
        self._odd: dict[tuple[int, int], list[Any]] = {}
        self._copies: dict[tuple[int, int], np.ndarray] = {}  # The chosen ones, on the host.
        pairs = zip(families, sums, strict=True)
        places = {i: (x, table, n) for x, table in pairs for n, i in enumerate(x.leaves)}
        for choice in choices:
            family, table, column = places[choice.leaf]
            for row, own in enumerate(family.own):
                if own[0] == choice.shard:
                    side = self._good if int(table[row, column]) == choice.checksum else self._odd
                    side.setdefault((choice.leaf, own[0]), []).append(family.grid.devices[own])

    @property
    def leaves(self) -> set[int]:
        return {choice.leaf for choice in self._choices}

    def mend(self, members: Members, pieces: Sequence[Pieces], *, for_devices: bool) -> None:
        """Replace the odd copies among the captured `pieces`.

        Args:
            for_devices: Whether `on_devices` will be called, which needs all chosen copies.
        """
        stored = self._layout.schema.leaves
        wanted = [(i, n) for i, n in self._odd if for_devices or stored[i].box(n) in pieces[i]]
        if any(choice.donors for choice in self._choices):
            self._exchange(members, {shard for shard in wanted if shard not in self._good})
        for i, n in wanted:
            if (box := stored[i].box(n)) in pieces[i]:
                pieces[i][box] = self._copy(i, n)

    def on_devices(self) -> list[Any]:
        """The values, with new buffers in place of the odd ones, for a policy that runs there."""
        values = list(self._values)
        for i in sorted(self.leaves):
            if is_key((x := values[i]).dtype):  # Patches take keys from the capture.
                continue
            shards = own_shards(x)
            for n in self._layout.schema.held_by(i, self._layout.rank):
                for device in self._odd.get((i, n), ()):
                    shards[device] = jax.device_put(self._copy(i, n), shards[device].sharding)
            # So that all ranks compile one program, none keeps a weak type.
            arrays = [jax.lax.convert_element_type(each, x.dtype) for each in shards.values()]
            values[i] = jax.make_array_from_single_device_arrays(x.shape, x.sharding, arrays)
        return values

    def has_nan(self, i: int) -> bool:
        """Whether this rank's copies of leaf `i` do. NaN in an odd one does not count."""
        odd = {device for (leaf, _), some in self._odd.items() if leaf == i for device in some}
        shards = self._values[i].addressable_shards
        distinct = {str(shard.index): shard.data for shard in shards if shard.device not in odd}
        return any(has_nan(np.asarray(x)) for x in distinct.values())

    def _copy(self, i: int, n: int) -> np.ndarray:
        if (i, n) not in self._copies:
            self._copies[i, n] = self._blank(i)
            np.copyto(self._copies[i, n], own_shards(self._values[i])[self._good[i, n][0]])
        return self._copies[i, n]

    def _blank(self, i: int) -> np.ndarray:
        leaf = self._layout.schema.leaves[i]
        return allocate(leaf.shard_shape, leaf.numbers)

    def _exchange(self, members: Members, lacking: set[tuple[int, int]]) -> None:
        """Host to host, so that the good bytes never pass through a device that is in doubt."""
        peers, offers, parts = members.peers.fork("replicas"), {}, []

        def prepare() -> None:
            for choice in self._choices:
                shard, donors = (choice.leaf, choice.shard), choice.donors
                if peers.rank in donors:
                    offers[str(shard)] = Offer.of(as_bytes(self._copy(*shard)))
                elif shard in lacking:
                    self._copies[shard] = out = self._blank(choice.leaf)
                    donor = donors[peers.rank % len(donors)]
                    parts.append(Fetch(donor, str(shard), 0, as_bytes(out)))

        def locate(_: list[None]) -> str:
            return members.coordinator or coordinator_address()

        address = peers.agree("offer a replica", prepare, locate, (None, str))
        link = Link(dataclasses.replace(members, peers=peers, coordinator=address))
        with contextlib.closing(link), link.offering(offers):
            link.open(())
            peers.together("fetch a replica", lambda: link.fetch(parts))
