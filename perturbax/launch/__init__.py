"""Joining a job, and the supervisor that runs drills on one machine."""

from perturbax.launch._worker import initialize, stage_deaths
from perturbax.runtime import observe_saves

__all__ = ["initialize"]

observe_saves(stage_deaths)
