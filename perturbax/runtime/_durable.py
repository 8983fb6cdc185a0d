"""The Manager's durable level: an epoch, and the chain of patches that is being added to."""

import functools
from typing import Any

import jax

from perturbax.checkpoint._policy import Policy, PolicyState, offloads, with_default_offload
from perturbax.errors import InputError, StorageError
from perturbax.layout.leaves import Leaf, PyTree
from perturbax.runtime._background import Background
from perturbax.storage._catalog import Catalog
from perturbax.storage._packing import index_json
from perturbax.storage._peers import Peers
from perturbax.storage._staging import stage, stage_patch
from perturbax.storage._write import Writer


class Durable:
    """All ranks make the same calls in the same order."""

    def __init__(
        self,
        catalog: Catalog,
        peers: Peers,
        policy: Policy | None,
        keep: int,
        background: Background,
    ) -> None:
        self._catalog, self._peers, self._policy, self._keep = catalog, peers, policy, keep
        self._writer: Writer | None = None
        self._carry: PolicyState | None = None
        self._leaves: tuple[Leaf, ...] | None = None  # Of the chain, while it can be added to.
        self._serial = 0  # Of the chain's last link.
        self.background = background

    @property
    def epoch(self) -> str | None:
        return self._writer.epoch if self._writer else None

    def can_patch(self, leaves: tuple[Leaf, ...]) -> bool:
        return self._leaves == leaves

    def wait_for_patch(self) -> None:
        """Wait until there is room for a patch.

        So that a slow full checkpoint does not stop the loop, half a state's worth may wait behind
        it, unless they would wait on an accelerator.
        """
        assert self._policy is not None and self._carry is not None
        in_host_memory = offloads(self._policy) or jax.default_backend() == "cpu"
        most = int(0.5 / self._carry.block_map.patch_share) if in_host_memory else 1
        self.background.wait_for_room("patch", most)

    def end_chain(self) -> None:
        self._carry = self._leaves = None

    def resign(self) -> None:
        """Make the next save claim a new epoch."""
        self.end_chain()
        self._writer = None

    def claim(self, step: int, *, restored: bool) -> None:
        """Become the directory's writer, before the first save."""
        epoch, last, problem = None, -1, None
        if self._peers.rank == 0:
            try:
                names = self._catalog.names()
                if names and not restored:
                    last = names[-1].step
                elif not restored:  # Orbax may be saving the same steps beside us.
                    last = max((x.step for x in self._catalog.plain() if x.step > step), default=-1)
                epoch = self._catalog.claim() if step > last else None
            except OSError as error:
                problem = f"Cannot write to {self._catalog.root}: {error}. Check the directory."
        epoch, last, problem = self._peers.gather((epoch, last, problem), "start saving")[0]
        if problem:
            raise StorageError(problem)
        if epoch is None:
            raise InputError(
                f"{self._catalog.root} holds a run that reached step {last}, and saving step "
                f"{step} would abandon it. Call `restore` first, or use a new directory."
            )
        self._writer = Writer(self._catalog, self._peers, epoch, self._keep)

    def save_full(
        self, serial: int, record: dict[str, Any], state: PyTree, leaves: tuple[Leaf, ...]
    ) -> None:
        assert self._writer is not None
        self.end_chain()  # Frees the old references before the new ones are made.
        if self._policy is not None:
            policy = with_default_offload(self._policy, jax.default_backend() != "cpu")
            self._policy, self._carry = policy, policy.init(state)
        record = record | {"index": index_json(self._carry.block_map) if self._carry else None}
        values, treedef = jax.tree.flatten(state)
        staged = stage(leaves, values)
        write = functools.partial(self._writer.write_full, serial, record, leaves, treedef, staged)
        self.background.submit("full", record["step"], write)
        self._leaves, self._serial = leaves, serial

    def save_patch(self, serial: int, record: dict[str, Any], state: PyTree) -> None:
        assert self._writer is not None and self._policy is not None and self._carry is not None
        carry, leaves = self._carry, self._leaves
        self.end_chain()  # The carry is donated: if this fails, the next save must be a full one.
        self._carry, patch = stage_patch(self._policy, carry, state)
        write = functools.partial(self._writer.write_patch, serial, self._serial, record, patch)
        self.background.submit("patch", record["step"], write)
        self._leaves, self._serial = leaves, serial
