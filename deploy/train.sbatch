#!/bin/bash
# sbatch --nodes 16 deploy/train.sbatch python train.py
#
# Starts one `muster run` on each node, with WORKERS workers each (default 8). With ETCD=URLS, the
# first three nodes elect a coordinator there, and the job outlives any node. Otherwise it needs
# its first node to recover from a failure.

#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --signal=TERM@120
#SBATCH --output=muster-%j.out
set -euo pipefail

folder=$PWD/muster-$SLURM_JOB_ID
mkdir -p "$folder"
# `muster status`, `muster drain` and the dashboard need the token. A requeued job keeps it, as its
# state in etcd is known by it.
[[ -s $folder/token ]] || (umask 077 && od -An -N16 -tx1 /dev/urandom | tr -d ' \n' >"$folder/token")
MUSTER_TOKEN=$(<"$folder/token")
export MUSTER_TOKEN

# Slurm sends SIGTERM 120 s before the time limit, so there is time for a last checkpoint.
flags=(-n "${WORKERS:-8}" --grace-period 100s --log-dir "$folder" --event-log "$folder/events")
if [[ -n ${ETCD-} ]]; then
  port=$((61440 + SLURM_JOB_ID % 4096))
  candidates=$(scontrol show hostnames | sed -n "1,3s/\$/:$port/p" | paste -sd,)
  flags+=(--etcd "$ETCD" --etcd-prefix "/muster-jobs/$SLURM_JOB_ID" --coordinator "$candidates")
fi
srun --no-kill --kill-on-bad-exit=0 --wait=0 muster run "${flags[@]}" -- "$@"
