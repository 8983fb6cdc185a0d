#!/bin/bash
# sbatch examples/cluster/slurm.sbatch [SCRIPT [DIRECTORY [STEPS]]]
#
# Each rank is a step of its own, with a whole node, so that only what dies is started again. The
# other ranks restart in place and keep their snapshots. docs/cluster.md has the whole story.
# SCRIPT must pass the variable RESTARTS to `px.initialize`, as the example does.
#SBATCH --job-name=train
#SBATCH --nodes=5
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
# Keep the allocation when a node fails.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# Warn this script ahead of the time limit: enough for a step and a full checkpoint.
#SBATCH --signal=B:USR1@300
# Load modules or activate an environment here, so that `python` is yours.
set -u

script=${1:-examples/flax_linen.py}
directory=${2:-$HOME/checkpoints/train} # Shared by all nodes.
steps=${3:-100000}
size=$((SLURM_JOB_NUM_NODES - ${SPARES:-1}))
replacements=${REPLACEMENTS:-20} # In one allocation. After that the job fails.
requeues=${REQUEUES:-100}        # After so many, a lack of nodes fails the job.
poll=${POLL_SECONDS:-30}         # Between questions to Slurm about the nodes.
port=$((61440 + SLURM_JOB_ID % 4096))
stopped=75 # The status of a rank that has saved and is not done.

export PERTURBAX_RANKS=$size PYTHONUNBUFFERED=1 RESTARTS=${RESTARTS:-100}
export SLURM_EXIT_ERROR=213 # Tells a failure of srun from one of the script.

say() { echo "slurm.sbatch: $*" >&2; }

# Where RemoveIPC is on, logind empties a user's /dev/shm when their last login to a node ends.
memory=/dev/shm
login=(org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager)
if [[ -z ${LOCAL_DIR:-} && $(busctl get-property "${login[@]}" RemoveIPC 2>/dev/null) == *true ]]; then
  memory=/tmp
  say "logind may empty /dev/shm, so snapshots go to $memory. LOCAL_DIR chooses another place."
fi
local_dir=${LOCAL_DIR:-$memory}/perturbax-job-$SLURM_JOB_ID

# By rank: its node, the process id of its srun while that runs, and its status once it has ended.
declare -a node=() srun=() ended=()
# By node: whether it can be used, has a rank, or could not run a step; and its lookout's srun.
declare -A up=() taken=() broken=() lookout=()
notice=''

# Set `nodes` to those that can still be used. The first runs this script, unless it is broken.
list_nodes() {
  local list name
  until list=$(squeue --noheader --job="$SLURM_JOB_ID" --format=%N); do sleep 5; done
  nodes=() up=()
  for name in $(scontrol show hostnames "$list"); do
    [[ -n ${broken[$name]:-} ]] || nodes+=("$name") up[$name]=1
  done
  listed=$SECONDS free=${#nodes[@]}
}

is_up() { [[ -n $1 && -n ${up[$1]:-} ]]; }

# Run a command on one node, in the background.
on() {
  srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" --mpi=none "${@:2}" </dev/null &
}

# Requeue only a running job: `scontrol requeue` would also revive one that has been cancelled.
requeue() {
  if [[ $(squeue --noheader --job="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    say "$1, so the job is requeued."
    scontrol requeue "$SLURM_JOB_ID"
  fi
}

# If this script's own node fails, Slurm keeps the job and nothing restarts the script.
look_out() {
  local list
  while sleep "$2"; do
    list=$(squeue --noheader --job="$SLURM_JOB_ID" --format=%N) || continue
    [[ $'\n'$(scontrol show hostnames "$list")$'\n' == *$'\n'$1$'\n'* ]] || requeue "$1 has failed"
  done
}

post_lookouts() {
  local name code
  code="$(declare -f say requeue look_out); look_out $SLURMD_NODENAME $poll"
  for name in "${!lookout[@]}"; do
    is_up "$name" && kill -0 "${lookout[$name]}" 2>/dev/null || unset "lookout[$name]"
  done
  for name in "${nodes[@]}"; do
    if ((${#lookout[@]} < 2)) && [[ $name != "$SLURMD_NODENAME" && -z ${lookout[$name]:-} ]]; then
      on "$name" --job-name=lookout --quiet bash -c "trap 'exit 0' TERM; $code"
      lookout[$name]=$!
    fi
  done
}

# Give a rank a node that no other has. This script's comes last, so that it is a spare.
place() {
  local name
  while ((free-- > 0)); do
    name=${nodes[free]}
    if [[ -z ${taken[$name]:-} ]]; then
      node[$1]=$name taken[$name]=1
      return
    fi
  done
  ((${SLURM_RESTART_COUNT:-0} < requeues)) || fail 1 "No spare node is left, yet again"
  hand_over "No spare node is left"
}

start() {
  say "Starting rank $1 on ${node[$1]}."
  PERTURBAX_RANK=$1 JAX_COORDINATOR_ADDRESS=${node[0]}:$port \
    on "${node[$1]}" --job-name="rank-$1" python "$script" "$directory" "$steps" "$local_dir"
  srun[$1]=$!
}

# Wait a moment, and note the status of each rank that has ended.
reap() {
  local rank
  sleep 1
  for rank in "${!srun[@]}"; do
    if ! kill -0 "${srun[rank]}" 2>/dev/null; then
      wait "${srun[rank]}"
      ended[rank]=$?
      unset "srun[rank]"
      ((ended[rank] != SLURM_EXIT_ERROR)) || broken[${node[rank]}]=1
      listed=-$poll
    fi
  done
}

# On SIGTERM, srun kills its step.
kill_ranks() {
  local rank
  for rank; do [[ -z ${srun[rank]:-} ]] || kill "${srun[rank]}" 2>/dev/null; done
  for rank; do
    [[ -z ${srun[rank]:-} ]] || ! is_up "${node[rank]}" || wait "${srun[rank]}"
    unset "srun[rank]" "ended[rank]"
  done
}

# Ask the ranks to save and stop, and wait until they have.
stop_ranks() {
  [[ $notice == TERM ]] || scancel --signal=TERM "$SLURM_JOB_ID" # Not to this script.
  while ((${#srun[@]})); do reap; done
}

free_memory() {
  local name removals=()
  for name in "${nodes[@]}"; do
    on "$name" --job-name=clean-up --quiet rm -rf "$local_dir"
    removals+=($!)
  done
  ((${#removals[@]} == 0)) || wait "${removals[@]}"
}

# Leave an unfinished run to the next allocation.
hand_over() {
  stop_ranks
  if [[ $notice != TERM ]]; then
    # Unless every rank has saved, the snapshots may be newer than what is durable.
    [[ $(printf '%s\n' "${ended[@]}" | grep -cx $stopped) != "$size" ]] || free_memory
    requeue "$1"
  fi
  exit $stopped
}

fail() {
  say "$2, so the job fails."
  stop_ranks
  free_memory
  exit "$1"
}

trap 'notice=${notice:-USR1}' USR1
trap 'notice=TERM' TERM # Slurm is ending the job, has told the ranks, and requeues it or not.

list_nodes
((size > 0)) || fail 2 "SPARES leaves none of the $SLURM_JOB_NUM_NODES nodes to train on"
ranks=($(seq 0 $((size - 1))))
lost=("${ranks[@]}")
while true; do
  # Ranks cannot follow rank 0 to another address, or come back once they have ended.
  if ((${#lost[@]})) && { ((${#ended[@]})) || ! is_up "${node[0]:-}"; }; then
    lost=("${ranks[@]}")
  fi
  kill_ranks "${lost[@]}"
  for rank in "${lost[@]}"; do
    is_up "${node[rank]:-}" || place "$rank"
  done
  for rank in "${lost[@]}"; do start "$rank"; done
  post_lookouts

  reap
  lost=()
  [[ -z $notice ]] || hand_over "The time limit is near"
  ((SECONDS - listed < poll)) || list_nodes

  for rank in "${ranks[@]}"; do
    status=${ended[rank]:-running}
    if ! is_up "${node[rank]}"; then # Whatever the status: srun gives 0 when its node fails.
      say "Rank $rank was lost with ${node[rank]}."
    elif [[ $status == running || $status == 0 ]]; then
      continue
    elif ((status == stopped)); then
      hand_over "Rank $rank was told to stop"
    elif ((status == 128 + 9 || status == 128 + 15)); then # Others were retried in place.
      say "Rank $rank was killed by signal $((status - 128))."
    else
      fail "$status" "Rank $rank exited with status $status"
    fi
    unset "ended[rank]"
    lost+=("$rank")
  done
  if ((${#lost[@]})); then
    ((replacements-- > 0)) || fail 1 "Ranks were lost too often"
  elif ((${#srun[@]} == 0)); then
    stop_ranks # Only the lookouts are left.
    free_memory
    exit 0
  fi
done
