"""The running checkpoint: policies that turn a state into patches, replay and partial restore."""

from perturbax.checkpoint._factories import Options, delta, lossless, priority, random, round_robin
from perturbax.checkpoint._patch import Patch, apply, partial_restore
from perturbax.checkpoint.policy import Policy

__all__ = [
    "Options",
    "Patch",
    "Policy",
    "apply",
    "delta",
    "lossless",
    "partial_restore",
    "priority",
    "random",
    "round_robin",
]
