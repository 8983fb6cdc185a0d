"""Real schedulers run only under `make cluster`, which cuts them off from every network."""

from schedulers.isolated import is_inside

collect_ignore = [] if is_inside() else ["test_slurm.py", "test_mpi.py", "test_kubernetes.py"]
