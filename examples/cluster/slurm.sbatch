#!/bin/bash
# sbatch examples/cluster/slurm.sbatch
#
# Restarts happen as new steps of one allocation, so the surviving nodes keep their /dev/shm.
# A requeued job would get other nodes, and could recover from durable storage only.
#SBATCH --job-name=train
#SBATCH --nodes=5
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# Keep the allocation when a node fails.
#SBATCH --no-kill
# Ahead of the time limit, send the ranks SIGTERM: they save one step and set `should_stop`.
#SBATCH --signal=TERM@300

nodes=4  # The fifth is a spare.
directory=$HOME/checkpoints/train  # Shared by all nodes.
local_dir=/dev/shm/$USER-train

for restart in 0 1 2 3 4 5; do
  # Ranks may land on any of the allocation's healthy nodes. One rank's failure ends the step.
  if PERTURBAX_RESTART=$restart srun --nodes=$nodes --ntasks=$((8 * nodes)) --kill-on-bad-exit=1 \
    python examples/flax_linen.py "$directory" 100000 "$local_dir"; then
    exit 0
  fi
done
exit 1
