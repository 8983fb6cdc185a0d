"""Digests, and JSON that carries its own digest and format version."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash

from perturbax.errors import DamageError, StorageError
from perturbax.layout.boxes import as_bytes

FORMAT = 3
_OLDEST_TYPED = 2  # From this format on, all but records have today's types.
LARGEST_SEALED = 2**30
_LINE = 17  # A digest and a line end.
_T = TypeVar("_T")


class _Version(msgspec.Struct):
    format: int


def digest(*parts: bytes | np.ndarray) -> str:
    """XXH3-64 of the parts' bytes, one after another."""
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(as_bytes(part).data if isinstance(part, np.ndarray) else part)
    return state.hexdigest()


def seal(record: msgspec.Struct) -> bytes:
    """A line with the digest of the rest, then `record` and its format as JSON."""
    text = msgspec.json.encode({"format": FORMAT} | msgspec.structs.asdict(record))
    if len(text) + _LINE > LARGEST_SEALED:
        raise StorageError(
            f"A record would take {len(text):,} bytes, over the limit of 1 GiB. Pass less as "
            "`extra`, or stack like leaves into one."
        )
    return digest(text).encode() + b"\n" + text


def version_of(sealed: bytes, source: object) -> int:
    """The format of intact `sealed` bytes. A newer one is refused, since it is no damage."""
    if sealed[:_LINE] != digest(body_of(sealed)).encode() + b"\n":
        raise DamageError(f"{source} does not match its digest")
    with refusing(source):
        version = msgspec.json.decode(body_of(sealed), type=_Version).format
    if version > FORMAT:
        raise StorageError(
            f"{source} has format {version}, and this release reads up to format {FORMAT}. "
            "Upgrade perturbax."
        )
    return version


def unseal(sealed: bytes, kind: type[_T], source: object) -> _T:
    """Undo `seal`. `source` names the file in errors."""
    if version_of(sealed, source) < _OLDEST_TYPED:
        raise DamageError(f"{source} has an unexpected format")
    with refusing(source):
        return msgspec.json.decode(body_of(sealed), type=kind)


def body_of(sealed: bytes) -> Any:
    return memoryview(sealed)[_LINE:]


def frame(header: msgspec.Struct) -> bytes:
    """What precedes a body of bytes: a length in 8 bytes, then the sealed `header`.

    The body then starts at a multiple of 8, since spaces pad the header.
    """
    sealed = seal(header)
    text = sealed[_LINE:] + b" " * (-len(sealed) % 8)
    return (_LINE + len(text)).to_bytes(8, "little") + digest(text).encode() + b"\n" + text


def header_size(start: bytes, file_size: int, source: object) -> int:
    """Where the body begins in a file that `frame` started with these 8 bytes."""
    end = 8 + int.from_bytes(start, "little")
    if end > min(file_size, LARGEST_SEALED):
        raise DamageError(f"{source} is shorter than its header")
    return end


@contextlib.contextmanager
def refusing(source: object) -> Iterator[None]:
    """Turn a record's failed check into damage to `source`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, RecursionError, msgspec.DecodeError) as error:
        raise DamageError(f"{source} makes no sense ({str(error)[:200]})") from None
