#!/bin/bash
# usage: sbatch [--nodes N] [--cpus-per-task N] [--gpus ...] deploy/slurm.sbatch TRAIN_ARGUMENTS
#
# Trains on one node or several. After pre-emption, and at the job's time limit, the run is saved
# and requeued. Submit it with Repertory's venv active, from a folder that all nodes share, and
# with a --time well above the warning below, or the job will do nothing but requeue.
#SBATCH --job-name=repertory
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

export START_S=300 WARNED=138 # 128 + SIGUSR1
# The last task of an array has the id of the whole array.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
driver='' signal='' has_cluster=''

# Slurm may send SIGTERM to every process at once. Ray must outlive the save, and a second signal
# would cut the driver's short. Ray puts in handlers, so ignoring the signal is not enough.
deaf() {
  exec python3 -c 'import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.execvp(sys.argv[1], sys.argv[1:])' "$@"
}

# One node's Ray. It prints the head's address once it is up, and lasts until its input closes.
node() {
  head=$1 script=$2 ray=''
  trap '' USR1
  # A GraceTime begins with SIGTERM to the steps alone, and the driver would replace its workers.
  trap '[[ $SLURMD_NODENAME != "$head" ]] || kill -TERM "$script" || true' TERM
  trap 'set +e; [[ $ray ]] && pkill -KILL --session "$ray"; rm -rf "$RAY_TMPDIR"; echo' EXIT
  # Another job's Ray may be here too. Port 0 is any free one, but the client server refuses 0.
  free=$(python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
  role=(--head --port=0 --ray-client-server-port="$free" --include-dashboard=false)
  if [[ $SLURMD_NODENAME != "$head" ]]; then
    mkdir -m 700 "$RAY_TMPDIR"
    read -rt "$START_S" address
    role=(--address="$address")
  fi
  # ray-tls writes under the home directory, which other jobs share.
  printenv RAY_AUTH_TOKEN |
    PYTHONUSERBASE=${PYTHONUSERBASE:-~/.local} HOME=$RAY_TMPDIR repertory ray-tls >/dev/null
  source "$RAY_TMPDIR/.ray/tls/env"
  deaf setsid ray start "${role[@]}" --block --disable-usage-stats \
    --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --object-store-memory=$((2 ** 30)) \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 >/dev/null &
  ray=$! && disown
  until [[ -s $RAY_TMPDIR/ray/ray_current_cluster ]]; do
    kill -0 "$ray" && ((SECONDS < START_S)) || exit 1
    sleep 0.5
  done
  echo "$(<"$RAY_TMPDIR/ray/ray_current_cluster")"
  while read -r _; do :; done
}

start_cluster() {
  RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
  mkfifo "$RAY_TMPDIR"/{in,out}
  # On SIGTERM srun tries to force its step to end, so it leaves this script's tree of processes.
  setsid --fork srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --whole \
    --export=ALL --mpi=none --wait=0 --kill-on-bad-exit=0 \
    bash -euc "$(declare -f deaf node); node $SLURMD_NODENAME $$" \
    <"$RAY_TMPDIR/in" >"$RAY_TMPDIR/out" &
  exec 3>"$RAY_TMPDIR/in" 4<"$RAY_TMPDIR/out"
  has_cluster=1
  for ((up = 0; up < SLURM_JOB_NUM_NODES; up++)); do
    if ! read -rt "$START_S" -u 4 RAY_ADDRESS || [[ ! $RAY_ADDRESS ]]; then
      echo "error: Ray started on only $up of $SLURM_JOB_NUM_NODES nodes" >&2
      exit 1
    fi
    ((up)) || echo "$RAY_ADDRESS" >&3
  done
  export RAY_ADDRESS
  source "$RAY_TMPDIR/.ray/tls/env"
}

on_signal() {
  [[ ! $signal ]] || return 0
  signal=$1
  [[ $driver ]] || exit "$WARNED"
  kill -USR1 "$driver" || true
}

finish() {
  local status=$?
  set +e
  trap '' TERM USR1
  [[ $has_cluster ]] && exec 3>&- && timeout 20 cat <&4 >/dev/null
  rm -rf "$RAY_TMPDIR"
  ((status == WARNED)) || return
  state=$(timeout 60 squeue --noheader --jobs="$job" --Format=State,Reason,PreemptTime)
  # Warned, in a GraceTime, or out of time. Any other job is cancelled, or requeued already.
  case "$signal ${state/SIGNALING/RUNNING}" in
    "USR1 RUNNING"* | "TERM RUNNING"*[0-9]* | *TimeLimit*) timeout 60 scontrol requeue "$job" ;;
  esac
}

unset RAY_ADDRESS
RAY_TMPDIR=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-XXXXXX")
export RAY_TMPDIR
trap finish EXIT
trap 'on_signal TERM' TERM
trap 'on_signal USR1' USR1
((SLURM_JOB_NUM_NODES == 1)) || start_cluster

# The user's arguments come last, so that they win.
deaf repertory train --resume --run-dir "runs/slurm-$job" \
  --set run.time_limit_spans_resumes=true "$@" 3>&- 4<&- &
driver=$!
# A signal interrupts `wait`. Slurm's SIGKILL is the deadline of the save.
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
wait "$driver"
