#!/usr/bin/env bash
# One torchrun agent on each node. Usage:  sbatch --nodes 4 tools/slurm.sh RECIPE --out DIR [flags]
# DIR must be on a file system that all nodes share. Submitting the same line again resumes the run.
#SBATCH --job-name=megak3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
# SIGTERM five minutes before the time limit makes the job save and exit.
#SBATCH --signal=TERM@300
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES HEAD=${hosts%%$'\n'*} JOB=$SLURM_JOB_ID
exec srun --kill-on-bad-exit=1 bash tools/torchrun.sh "$@"
