"""What a Manager has from its first `restore` or `save` on: how that is set up, and wound up."""

import contextlib
import functools
from typing import NamedTuple, Self

import jax

from perturbax.cluster import JaxCoordinator, host_name
from perturbax.durable import Store
from perturbax.errors import InputError
from perturbax.runtime._given import Given
from perturbax.runtime._job import Job
from perturbax.runtime._lookout import Lookout
from perturbax.runtime._metrics import Metrics
from perturbax.runtime._preemption import Notices
from perturbax.runtime._rescue import rescue
from perturbax.runtime._saver import Saver
from perturbax.runtime._schedule import Schedule
from perturbax.runtime._settings import ManagerSettings
from perturbax.runtime._watchdog import Watchdog


class Joined(NamedTuple):
    job: Job
    saver: Saver
    lookout: Lookout

    @classmethod
    def of(cls, settings: ManagerSettings, store: Store, metrics: Metrics) -> Self:
        """Meet the other ranks, and start the threads that watch the loop."""
        settings.check_back_ends()
        job = Job.join(settings, store, JaxCoordinator(), host_name(), metrics)
        saver = Saver(job)
        watchdog = Watchdog(
            settings, job.members, lambda: any(level.background.kinds for level in job.levels)
        )
        from_afar = functools.partial(rescue, job, saver, None, lambda: None)
        return cls(job, saver, Lookout(job.peers, saver.object_to, from_afar, watchdog))

    def leave(
        self,
        notices: Notices,
        schedule: Schedule,
        given: Given | None,
        *,
        has_stopped: bool,
        is_failing: bool,
    ) -> None:
        """Finish the writes, and save what a notice calls for that no `save` has acted on.

        Args:
            given: What the last `save` was given.
            has_stopped: Whether a `save` has acted on a notice.
            is_failing: Whether the script has raised.
        """
        lookout = self.lookout
        lookout.close()
        if not has_stopped and (
            notices.has_notice(is_failing=is_failing) or lookout.is_any_leaving()
        ):
            self._rescue(schedule, given)
            # An exception, here or on another rank, ends the job and says more than the signal.
            if is_failing or lookout.has_rescued:
                notices.acted()
        elif not is_failing:
            lookout.take_leave()
        self.saver.wait()

    def _rescue(self, schedule: Schedule, given: Given | None) -> None:
        (job, saver, lookout), state = self, given and given.state()

        def save_state() -> None:
            if given and not job.durable.has_in_full(given.step):
                due = schedule.due(given.step, ending=True)
                with contextlib.suppress(InputError):  # The state matters more than its metrics.
                    given.measure()
                with jax.set_mesh(None):
                    saver.save(due, state, jax.tree.flatten(state), given)

        if not lookout.has_rescued:
            lookout.announce_leaving()
            rescue(job, saver, given.step if given and state is not None else None, save_state)
