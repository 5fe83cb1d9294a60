#!/bin/bash
# sbatch --nodes 16 deploy/train.sbatch python train.py
#
# Starts one `muster run` on each node, with WORKERS workers each (default 8). With ETCD=URLS, the
# first three nodes elect a coordinator there. A requeued job resumes from its checkpoint, so the
# nodes must share the working directory.

#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --output=muster-%j.out
#SBATCH --open-mode=append
set -euo pipefail

folder=$PWD/muster-$SLURM_JOB_ID
run=${SLURM_RESTART_COUNT:-0}
mkdir -p "$folder"
echo "Run $run of job $SLURM_JOB_ID, on $SLURM_JOB_NODELIST"

# The default checkpoint folder has a new name in each run.
flags=(-n "${WORKERS:-8}" --checkpoint-dir "${MUSTER_CHECKPOINT_DIR:-$folder/checkpoints}")
flags+=(--log-dir "$folder" --event-log "$folder/events")

# Slurm's SIGKILL comes KillWait seconds after its SIGTERM. Muster needs a part of that to end.
kill_wait=$(scontrol show config | awk '$1 == "KillWait" { print $3 }')
flags+=(--grace-period "$((kill_wait > 1 ? kill_wait * 4 / 5 : 1))s")

if [[ -n ${ETCD-} ]]; then
  port=$((61440 + SLURM_JOB_ID % 4096))
  candidates=$(scontrol show hostnames | sed -n "1,3s/\$/:$port/p" | paste -sd,)
  # On the last run's prefix, the coordinator would wait for workers that were killed.
  prefix=/muster-jobs/$SLURM_JOB_ID
  flags+=(--etcd "$ETCD" --etcd-prefix "$prefix/$run" --coordinator "$candidates")
  echo "When the job has ended, remove its keys: etcdctl del --prefix $prefix/"
fi

status=0
srun --no-kill --kill-on-bad-exit=0 --wait=0 muster run "${flags[@]}" -- "$@" || status=$?
# Slurm takes a preempted job that exits within its GraceTime to have failed, and drops it.
if ((status != 0)) && scontrol show job "$SLURM_JOB_ID" | grep ' PreemptTime=[0-9]'; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
