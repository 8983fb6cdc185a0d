"""Real schedulers run only under `make cluster`, which cuts them off from every network."""

from schedulers.isolated import is_inside

_ISOLATED = "slurm", "mpi", "kubernetes", "partition"
collect_ignore = [] if is_inside() else [f"test_{x}.py" for x in _ISOLATED]
