"""Joining a job, restarts in place, and the supervisor that runs drills on one machine."""

from perturbax.launch._child import note_steps
from perturbax.launch._drill import stage_deaths
from perturbax.launch._initialize import initialize
from perturbax.manager import observe_saves

__all__ = ["initialize"]

observe_saves(note_steps)
observe_saves(stage_deaths)
