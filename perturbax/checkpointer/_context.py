"""Orbax's context and errors, as `Checkpointer` follows them."""

import contextvars
from typing import Any

from orbax.checkpoint import v1

from perturbax.errors import InputError


class MismatchError(InputError, KeyError):
    """What is asked for is not what was saved. Callers of Orbax catch that as a `KeyError`."""

    __str__ = InputError.__str__  # A `KeyError` would put the message in quotes.


def active_context(default: Any = None) -> Any:
    """The context of the innermost `with ocp.Context()` block, or else `default`.

    Raises:
        NotImplementedError: It has an option that cannot be honoured.
    """
    kind = v1.Context
    entered = (value for value in contextvars.copy_context().values() if isinstance(value, kind))
    context = next(entered, default) or kind()
    check_context(context)
    return context


def inside(context: Any) -> Any:
    """For `with`. A context that is entered twice is left too early, so this is a copy."""
    return v1.Context(context)


def check_context(context: Any) -> None:
    """Refuse options that change what is saved or loaded. Those that tune Orbax's I/O are moot."""
    saving, ranks = context.array.saving, context.multiprocessing
    is_set = {
        "array.saving.storage_options.dtype": saving.storage_options.dtype is not None,
        "array.saving.scoped_storage_options_creator": saving.scoped_storage_options_creator,
        "array.loading.enable_padding_and_truncation": (
            context.array.loading.enable_padding_and_truncation
        ),
        "multiprocessing.primary_host": ranks.primary_host != 0,
        "multiprocessing.active_processes": ranks.active_processes is not None,
        "deletion.gcs_deletion_options.todelete_full_path": (
            context.deletion.gcs_deletion_options.todelete_full_path
        ),
        "file.path_permission_mode": context.file.path_permission_mode is not None,
        "checkpoint_layout": context.checkpoint_layout.name not in ("ORBAX", "AUTO"),
    }
    if options := ", ".join(f"`{name}`" for name, value in is_set.items() if value):
        raise NotImplementedError(
            f"px.Checkpointer does not support the context's {options}. Leave it at its default, "
            "or use Orbax's class."
        )
