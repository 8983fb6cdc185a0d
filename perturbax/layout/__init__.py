"""Leaves, shards and blocks: where each value of a sharded pytree lives."""

from perturbax.layout.lost import lost_devices, lost_hosts, select
from perturbax.layout.words import from_words, num_words, to_words

__all__ = ["from_words", "lost_devices", "lost_hosts", "num_words", "select", "to_words"]
