"""A user's pytree as arrays: the capture, leaves like a template's, `extra` and metrics."""

from perturbax.state._arguments import SaveArguments
from perturbax.state._arrays import (
    Arrays,
    PerHost,
    Translator,
    check_alike,
    check_alive,
    check_flags,
    check_not_empty,
    check_not_tied,
    check_not_traced,
    describe_state,
    from_arrays,
    list_per_host,
    to_arrays,
    wait_for_values,
)
from perturbax.state._building import build, cast_values, lay_out
from perturbax.state._capture import Capturer, Order, StateLayout, is_in_host_memory, to_host
from perturbax.state._extra import decode_extra

__all__ = [
    "Arrays",
    "Capturer",
    "Order",
    "PerHost",
    "SaveArguments",
    "StateLayout",
    "Translator",
    "build",
    "cast_values",
    "check_alike",
    "check_alive",
    "check_flags",
    "check_not_empty",
    "check_not_tied",
    "check_not_traced",
    "decode_extra",
    "describe_state",
    "from_arrays",
    "is_in_host_memory",
    "lay_out",
    "list_per_host",
    "to_arrays",
    "to_host",
    "wait_for_values",
]
