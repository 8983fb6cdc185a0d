"""A rank's engine without its threads: the real core and workers, one job after another."""

from unittest import mock

import jax
from msgspec.structs import replace

from perturbax.manager._capturing import Capturing, Request
from perturbax.manager._workers import Workers
from perturbax.schedule import Call, Failed, Meet, Reply, Run, Take, advance, decide
from perturbax.state import SaveArguments
from simulated_job.state import Capturer, extra_of


class Engine:
    def __init__(self, job, state):
        self._state, self._rank = state, job.peers.rank
        self._capturer = Capturer()
        self._capturing, self._workers = Capturing(job, self._capturer), Workers(job)
        self._run = Run(rules=job.settings.rules(self._rank))

    def save(self, step, level):
        """Meet, capture and write. Of the levels that are due, it saves only this one."""

        def decide_for_level(*arguments):
            decided = decide(*arguments)
            plan = decided.verdict
            assert level in plan.levels, plan
            parent = plan.parent if level == "patch" else None
            return replace(
                decided, verdict=replace(plan, parent=parent, snapshot=level == "snapshot")
            )

        self._capturer.step = step
        arguments = SaveArguments(step, *jax.tree.flatten(self._state), extra_of(self._rank, step))
        call = Call(kind="save", step=step, payload=Request(arguments, self._state))
        self._run, jobs = advance(self._run, call, 0.0)
        with mock.patch("perturbax.manager._capturing.decide", decide_for_level):
            while jobs:
                # The clean-up comes last, so that it can be counted apart.
                jobs.sort(key=lambda job: getattr(job, "kind", None) == "clean")
                jobs += self._do(jobs.pop(0))

    def close(self):
        self._capturing.close()

    def _do(self, job):
        """Returns the jobs that follow."""
        if isinstance(job, Reply):
            assert job.error is None, job.error
            return []
        if isinstance(job, Meet):
            event = self._capturing.meet(job)
        elif isinstance(job, Take):
            event = self._capturing.take(job)
        elif isinstance(event := self._workers.run(job), Failed):
            raise AssertionError(f"The job {job.kind} has failed.") from event.error
        self._run, jobs = advance(self._run, event, 0.0)
        return jobs
