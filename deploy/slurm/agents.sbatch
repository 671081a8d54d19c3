#!/usr/bin/env bash
# Lends a Slurm allocation to a cluster, and drains it before the time limit:
#
#     LEASELET_ADDRESS=HEAD:7470 sbatch --nodes 4 --time 8:00:00 agents.sbatch [AGENT FLAGS]
#
# The token comes from LEASELET_TOKEN or ~/.leaselet/token.
#
#SBATCH --job-name=leaselet
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=4:00:00
# "B:" signals this script alone. Otherwise Slurm would signal the workers too, and so end their calls.
#SBATCH --signal=B:USR1@300
set -euo pipefail

drain() {
  # A minute less than the warning, as Slurm looks at time limits only now and then.
  leaselet drain --selector "slurm-job=$SLURM_JOB_ID" --reason preemption --deadline 4m --no-wait ||
    echo "Could not drain: what still runs at the time limit will run again elsewhere." >&2
}
trap drain USR1

# shellcheck disable=SC2016  # Each node fills in its own name.
srun --kill-on-bad-exit=0 --wait=0 bash -c '
  exec leaselet agent --name "$SLURMD_NODENAME-$SLURM_JOB_ID" --label "slurm-job=$SLURM_JOB_ID" --join-timeout 5m "$@"
' agent "$@" &
agents=$!

# The signal ends a wait early.
while kill -0 "$agents" 2>/dev/null; do
  wait "$agents" || true
done
wait "$agents"
