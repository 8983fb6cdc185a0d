"""Faults that kill no process: preemption, hangs, bad replicas, and values that are not finite."""

from perturbax.health._finite import FiniteCheck, NotFinite, describe_nan, search_on_host
from perturbax.health._process import Death, process, wait_for_dropped
from perturbax.health._replicas import Digests, OnMismatch, Replicas, find_disputed
from perturbax.health._watch import Watch, Watched, read_watch
from perturbax.health._watchdog import Watchdog

__all__ = [
    "Death",
    "Digests",
    "FiniteCheck",
    "NotFinite",
    "OnMismatch",
    "Replicas",
    "Watch",
    "Watchdog",
    "Watched",
    "describe_nan",
    "find_disputed",
    "process",
    "read_watch",
    "search_on_host",
    "wait_for_dropped",
]
