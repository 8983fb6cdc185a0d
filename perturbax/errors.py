"""The errors that perturbax raises."""

# The exit status of a process that has saved its last step after SIGTERM: EX_TEMPFAIL.
STOPPED_STATUS = 75
# The exit status of a process that `hang_timeout` has ended. It means nothing to a shell, to
# timeout(1) or to Slurm, and is neither a signal's nor one of sysexits.h.
HANG_STATUS = 86
# The exit status of a job whose training has diverged for good. It is not to be restarted.
DIVERGED_STATUS = 87


class PerturbaxError(Exception):
    """Base of every error that perturbax raises."""


class InputError(PerturbaxError, ValueError):
    """An argument, a state or a user's file cannot be used as given."""


class DivergedError(InputError):
    """Training has gone wrong: the state holds NaN, or a watched metric has not come back.

    The step was not saved. `restore` now goes back as far as is needed, in this job or the next.
    """


class GivenUpError(DivergedError, SystemExit):
    """Rollbacks do not help. Unless it is caught, the process exits with `DIVERGED_STATUS`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = DIVERGED_STATUS


class StorageError(PerturbaxError):
    """A checkpoint could not be written or read. What was committed before is untouched."""


class DamageError(StorageError):
    """A stored file is missing, or is not what was written."""


class SupersededError(StorageError):
    """A newer job has started writing to the same directory."""


class PeerError(PerturbaxError):
    """Another process of the job stalled, died or failed."""


class ReplicaError(PerturbaxError):
    """Devices that should hold the same values do not, so the step was not saved."""


class DamageWarning(UserWarning):
    """Recovery passed over something damaged, and may have lost more work than it had to."""
