"""A Manager's arguments, checked."""

import dataclasses
import functools
import math
import numbers
import os
from datetime import timedelta
from pathlib import Path
from typing import Any, get_args

import jax

from perturbax.bounds.pace import PatchCosts, seconds
from perturbax.catalog import Keep
from perturbax.checkpoint import Policy
from perturbax.checkpoint.batches import host_device
from perturbax.checkpoint.policy import settings_of
from perturbax.counts import whole_number
from perturbax.errors import InputError
from perturbax.health import OnMismatch, read_watch
from perturbax.memory import is_in_memory
from perturbax.schedule import Interval, Level, Rules
from perturbax.storage import is_url

_LOSSLESS_SHARE = 0.05  # Of the state, until a patch has been measured: low enough to be tried.
_LEAST = {"tolerate": 0, "group_size": 2}
_INTERVALS = "full_every", "patch_every", "snapshot_every"


@dataclasses.dataclass
class ManagerSettings:
    """`Manager` documents them."""

    full_every: Interval = None
    policy: Policy | None = None
    patch_every: Interval = None
    keep: Keep = "auto"
    local_dir: str | None = None
    snapshot_every: Interval = None
    tolerate: int = 1
    group_size: int = 8
    timeout: Any = 600.0  # Becomes seconds.
    allow_nan: bool = False
    mtbf: Any = "6h"  # Becomes seconds.
    max_overhead: float = 0.02
    hang_timeout: Any = None  # Becomes seconds.
    on_replica_mismatch: OnMismatch = "mend"
    watch: Any = None  # Becomes `Watched`.
    max_rollbacks: int | None = None  # None for a front that does not heal.
    fulls_fall_due: bool = True  # As in `Rules`.

    def __post_init__(self) -> None:
        if not isinstance(self.policy, Policy | None):
            raise InputError(
                f"`policy` is {self.policy!r}. Pass one such as `checkpoint.delta(2)`."
            )
        if self.policy is None and self.patch_every is not None:
            raise InputError("`patch_every` needs a `policy`, such as `checkpoint.delta(2)`.")
        is_rule = hasattr(self.keep, "should_preserve") and not isinstance(self.keep, type)
        if not (
            is_rule or self.keep is None or (isinstance(self.keep, str) and self.keep == "auto")
        ):
            self.keep = _count_to_keep(self.keep)
        if self.local_dir is not None:
            if is_url(self.local_dir):
                raise InputError(
                    f"`local_dir` is {self.local_dir}. Use a folder on the host's own disk."
                )
            self.local_dir = os.path.abspath(os.path.expanduser(self.local_dir))
        self.timeout = _timeout("timeout", self.timeout)
        self.mtbf = seconds("mtbf", self.mtbf)
        if not (isinstance(self.max_overhead, numbers.Real) and 0 < self.max_overhead < 1):
            raise InputError(
                f"`max_overhead` is {self.max_overhead!r}. Pass a share of the wall time between 0 "
                "and 1, such as 0.02 for 2%."
            )
        hang = math.inf if self.hang_timeout is None else self.hang_timeout
        self.hang_timeout = None if hang == math.inf else _timeout("hang_timeout", hang)
        if self.on_replica_mismatch not in get_args(OnMismatch):
            raise InputError(
                f"`on_replica_mismatch` is {self.on_replica_mismatch!r}. Pass 'mend', 'warn', "
                "'raise' or 'ignore'."
            )
        self.watch = read_watch(self.watch)
        for name in _INTERVALS:
            setattr(self, name, _interval(name, getattr(self, name)))
        for name, least in _LEAST.items():
            setattr(self, name, whole_number(name, getattr(self, name), least))
        platforms = jax.config.jax_platforms  # type: ignore
        if platforms and "cpu" not in platforms.split(","):
            self._refuse_without_cpu()

    @functools.cached_property
    def intervals(self) -> dict[Level, Interval]:
        """Of each level that is set up."""
        found: dict[Level, Interval] = {"full": self.full_every}
        if self.policy:
            found["patch"] = self.patch_every
        if self.local_dir is not None:
            found["snapshot"] = self.snapshot_every
        return found

    def rules(self, rank: int, num_ranks: int = 1) -> Rules:
        return Rules(
            intervals=self.intervals,
            is_leader=rank == 0,
            num_ranks=num_ranks,
            fulls_fall_due=self.fulls_fall_due,
            mtbf=self.mtbf,
            max_overhead=self.max_overhead,
            patches=self.policy and _expected_of(self.policy),
            snapshots_wear=self.local_dir is not None and not is_in_memory(Path(self.local_dir)),
        )

    @property
    def is_lossless(self) -> bool:
        """Whether the policy is one for users who accept no approximate state."""
        return self.policy is not None and settings_of(self.policy).order == "lossless"

    def check_back_ends(self) -> None:
        """Call it once JAX may start them."""
        if self.policy and host_device() is None:
            self._refuse_without_cpu()

    def shared(self) -> str:
        """Those on which all ranks must agree."""
        values = {name: getattr(self, name) for name in (*_INTERVALS, *_LEAST)}
        values |= {"policy": bool(self.policy), "local_dir": self.local_dir is not None}
        values["allow_nan"] = bool(self.allow_nan)
        values["on_replica_mismatch"] = self.on_replica_mismatch
        values["watch"] = self.watch and self.watch.name
        return ", ".join(f"{name}={value}" for name, value in values.items())

    def _refuse_without_cpu(self) -> None:
        if self.policy and settings_of(self.policy).offload is not False:
            platforms = jax.config.jax_platforms or "cuda"  # type: ignore
            raise InputError(
                "Patches are made on the host's CPU, but JAX's CPU back end is switched off. Add "
                f"it, as in JAX_PLATFORMS={platforms},cpu, or give the policy offload=False."
            )


def _expected_of(policy: Policy) -> PatchCosts:
    settings = settings_of(policy)
    if settings.order == "lossless":
        return PatchCosts(_LOSSLESS_SHARE, 0.0)
    share, rounding = PatchCosts.of(settings.bits) if settings.bits else (1.0, 0.0)
    # What a patch leaves out is older by half of a round through all blocks, or of a chain.
    return PatchCosts(share * settings.fraction, rounding + min((1 / settings.fraction - 1) / 2, 3))


def _interval(name: str, value: Any) -> Interval:
    if value is None or (isinstance(value, timedelta) and value > timedelta(0)):
        return value
    try:
        return whole_number(name, value)
    except InputError:
        raise InputError(
            f"`{name}` is {value!r}. Pass a whole number of steps from 1 up, or a time such as "
            "`datetime.timedelta(minutes=10)`. Or leave it out, and it is chosen for you."
        ) from None


def _timeout(name: str, value: Any) -> float:
    if isinstance(value, bool):
        raise InputError(f'`{name}` is {value}. Pass a time: seconds, or text such as "10m".')
    return value if value == math.inf else seconds(name, value)


def _count_to_keep(keep: Any) -> int:
    try:
        return whole_number("keep", keep)
    except InputError:
        raise InputError(
            f"`keep` is {keep!r}. Pass 'auto', a whole number from 1 up, None to keep all, or a "
            "preservation policy of Orbax's, such as `ocp.checkpoint_managers.LatestN(3)`."
        ) from None
