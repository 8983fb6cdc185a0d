"""Faults, when they strike, trials that measure what they cost, and a detector of divergence.

A fault is a pure function, `state = fault(key, state)`, that keeps the state's structure, shapes,
dtypes and shardings. The model is that of Qiao et al., "Fault Tolerance in Iterative-Convergent
Machine Learning".
"""

from perturbax.faults._batches import nan_batch, poison_batch
from perturbax.faults._divergence import Detector, Health, Verdict, detect_divergence
from perturbax.faults._inject import Injector, crash, inject, staleness
from perturbax.faults._loss import (
    lose_blocks,
    lose_devices,
    lose_hosts,
    lose_layers,
    reset,
    rollback,
    stale,
)
from perturbax.faults._optax import wrap_optimizer
from perturbax.faults._perturb import adversarial, flip_bits, random, reduce_precision
from perturbax.faults._schedules import Schedule, at_step, geometric, with_probability
from perturbax.faults._trials import Trials, run_trials
from perturbax.faults.base import Fault, chain, on
from perturbax.faults.cost import Cost

__all__ = [
    "Cost",
    "Detector",
    "Fault",
    "Health",
    "Injector",
    "Schedule",
    "Trials",
    "Verdict",
    "adversarial",
    "at_step",
    "chain",
    "crash",
    "detect_divergence",
    "flip_bits",
    "geometric",
    "inject",
    "lose_blocks",
    "lose_devices",
    "lose_hosts",
    "lose_layers",
    "nan_batch",
    "on",
    "poison_batch",
    "random",
    "reduce_precision",
    "reset",
    "rollback",
    "run_trials",
    "stale",
    "staleness",
    "with_probability",
    "wrap_optimizer",
]
