"""Faults that kill no process: preemption, hangs, bad replicas, and values that are not finite."""

from perturbax.health._finite import FiniteCheck, NotFinite, refuse_nan, search_on_host
from perturbax.health._process import process, wait_for_dropped
from perturbax.health._replicas import Digests, OnMismatch, Replicas, find_disputed
from perturbax.health._watchdog import Watchdog

__all__ = [
    "Digests",
    "FiniteCheck",
    "NotFinite",
    "OnMismatch",
    "Replicas",
    "Watchdog",
    "find_disputed",
    "process",
    "refuse_nan",
    "search_on_host",
    "wait_for_dropped",
]
