"""Sizes, rates and times as people type them."""

import re
from datetime import timedelta

from perturbax.bounds._checks import number
from perturbax.errors import InputError

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SECONDS = {
    name: size
    for size, names in [
        (1e-6, "us µs"),
        (1e-3, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (7 * 86400, "w wk week weeks"),
        (365.25 / 12 * 86400, "mo month months"),
        (365.25 * 86400, "y yr yrs year years"),
    ]
    for name in names.split()
}


def seconds(name: str, value: float | str | timedelta, *, zero: bool = False) -> float:
    """A number of seconds, a `timedelta`, or text such as `1.5s`, `6 hours` or `1h30m`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str):
        text = value.strip().lower()
        parts = re.findall(rf"({_NUMBER})\s*([a-zµ]+)\s*", text[:100])
        if text != "0" and (
            not parts
            or re.sub(r"\s", "", text) != "".join(map("".join, parts))
            or any(unit not in _SECONDS for _, unit in parts)
        ):
            raise InputError(f"`{name}` is {value!r}. Write a time with its unit: 1.5s, 10min, 6h.")
        value = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    return number(name, value, zero=zero)


def size(name: str, value: float | str, *, rate: bool = False) -> float:
    """A number of bytes, or text such as `80GB` or `2 TiB`; for a `rate`, `2GB/s` or `10Gbps`."""
    if not isinstance(value, str):
        return number(name, value)
    pattern = rf"({_NUMBER})\s*(?:([kmgtp])(i?))?(b|bytes?|bits?)?"
    pattern += r"\s*(/\s*s|/\s*sec|ps)?" if rate else "()"
    match = re.fullmatch(pattern, value.strip()[:100], re.IGNORECASE)
    if not match or not (match[2] or match[4]):
        example = "2GB/s, 500MiB/s, 10Gbit/s" if rate else "80GB, 512MiB, 1.5TB"
        raise InputError(f"`{name}` is {value!r}. Write a number with its unit: {example}.")
    amount, prefix, binary, unit, per = (part or "" for part in match.groups())
    in_bits = unit.lower().startswith("bit") or (unit == "b" and per == "ps")
    if unit == "b" and prefix.isupper() and not in_bits:
        raise InputError(
            f"`{name}` is {value!r}, which may mean bits or bytes. Write {prefix}{binary}B for "
            f"bytes or {prefix}{binary}bit for bits."
        )
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return number(name, float(amount) * (1024 if binary else 1000) ** power / (8 if in_bits else 1))


def show_time(value: float) -> str:
    units = [(86400, "d"), (3600, "h"), (60, "min")]
    scale, unit = next(((s, u) for s, u in units if value >= 2 * s), (1, "s"))
    return f"{value / scale:.3g} {unit}"
