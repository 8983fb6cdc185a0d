#!/bin/bash
# sbatch examples/cluster/slurm.sbatch [SCRIPT [DIRECTORY [STEPS]]]
#
# It starts one process on each node, and those choose the ranks and the spares among themselves.
# SCRIPT must pass RESTARTS and SIZES to `px.initialize`, as the example does. See docs/cluster.md.
#SBATCH --job-name=train --nodes=5 --exclusive --mem=0 --gpus-per-node=8 --time=24:00:00
# Keep the allocation when a node fails.
#SBATCH --no-kill --requeue --open-mode=append
# Warn this script ahead of the time limit: enough for a step and a full checkpoint.
#SBATCH --signal=B:USR1@300
# Load modules or activate an environment here, so that `python` is yours.
set -u

say() { echo "slurm.sbatch: $*" >&2; }
on() { srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" --mpi=none "${@:2}" </dev/null & }
living_nodes() {
  local list
  until list=$(squeue --noheader --job="$SLURM_JOB_ID" --format=%N); do sleep 5; done
  scontrol show hostnames "$list"
}
is_up() { grep -qxF "$1" <<<"$(living_nodes)"; }
requeue() { # Only a running job: `scontrol requeue` would also revive one that has been cancelled.
  [[ $(squeue --noheader --job="$SLURM_JOB_ID" --format=%T) == RUNNING ]] || return
  say "$1, so the job is requeued."
  scontrol requeue "$SLURM_JOB_ID"
}

nodes=($(living_nodes | tac)) # By process. This script's own node comes last, and so is a spare.
export SIZES=${SIZES:-$((${#nodes[@]} - ${SPARES:-1}))} RESTARTS=${RESTARTS:-100}
export PERTURBAX_RANKS=${#nodes[@]} PERTURBAX_JOB_ID=$(od -An -N16 -tx8 /dev/urandom | tr -d ' ')
export JAX_COORDINATOR_ADDRESS=${nodes[0]}:$((61440 + SLURM_JOB_ID % 4096)) PYTHONUNBUFFERED=1
export SLURM_EXIT_ERROR=213 # Tells a failure of srun from one of the script.
smallest=$(tr , '\n' <<<"$SIZES" | sort -n | head -1) replacements=${REPLACEMENTS:-20}

# Where RemoveIPC is on, logind empties a user's /dev/shm when their last login to a node ends.
login=(org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager RemoveIPC)
[[ $(busctl get-property "${login[@]}" 2>/dev/null) == *true ]] && memory=/tmp || memory=/dev/shm
local_dir=${LOCAL_DIR:-$memory}/perturbax-job-$SLURM_JOB_ID
command=(python "${1:-examples/flax_linen.py}" "${2:-$HOME/checkpoints/train}" "${3:-100000}")

srun=() lost=0 outcome='' # The outcome is the status that ends this allocation.
patience=300              # Seconds after that, since the srun of a silent node may never end.
start() {
  PERTURBAX_RANK=$1 on "${nodes[$1]}" --job-name="process-$1" "${command[@]}" "$local_dir"
  srun[$1]=$!
}
stop() { # Ask the ranks to save and exit. This script does not get the signal.
  [[ -n $outcome ]] || { outcome=$1 reason=$2; scancel --signal=TERM "$SLURM_JOB_ID"; }
}
trap 'stop 75 "The time limit is near"' USR1
trap 'outcome=75 reason=' TERM # Slurm has told the ranks, and requeues the job or not.
for number in "${!nodes[@]}"; do start "$number"; done

# If this script's own node fails, Slurm keeps the job and nothing restarts the script.
lookout="$(declare -f say living_nodes is_up requeue); trap 'exit 0' TERM
  while sleep ${POLL_SECONDS:-30}; do is_up $SLURMD_NODENAME || requeue 'The batch host failed'; done"
for node in "${nodes[@]:0:3}"; do on "$node" --job-name=lookout --quiet bash -c "$lookout"; done

while ((${#srun[@]})) && [[ -z $outcome || $((patience--)) -gt 0 ]]; do
  sleep 1
  for number in "${!srun[@]}"; do
    kill -0 "${srun[number]}" 2>/dev/null && continue
    wait "${srun[number]}"
    status=$?
    unset "srun[number]"
    [[ -z $outcome ]] || continue
    if ! is_up "${nodes[number]}" || ((status == SLURM_EXIT_ERROR)); then # srun may give 0 for it.
      say "${nodes[number]} is lost."
      ((${#nodes[@]} - ++lost >= smallest)) || stop 75 "Too few nodes are left"
    elif ((status == 137 && replacements-- > 0)); then
      start "$number"
    elif ((status == 75 || status == 143)); then
      stop 75 "Process $number was told to stop"
    elif ((status == 0 || status == 87 || lost == 0)); then
      stop "$status" ""
    else # The others may have waited in vain for a majority.
      stop 75 "Process $number exited with status $status after a node was lost"
    fi
  done
done

if [[ $outcome != 75 ]] || [[ -n $reason && $lost == 0 ]]; then # The snapshots are not needed.
  for node in $(living_nodes); do on "$node" --quiet rm -rf "$local_dir" && removals+=($!); done
  wait "${removals[@]}"
fi
((lost && ${SLURM_RESTART_COUNT:-0} >= ${REQUEUES:-100})) || [[ -z $reason ]] || requeue "$reason"
exit "$outcome"
