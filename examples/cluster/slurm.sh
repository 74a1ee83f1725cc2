#!/usr/bin/env bash
# Trains under Slurm, with a replica on each node, so that keys never cross the network.
# Usage: sbatch slurm.sh TRAIN-OPTION...        Submit the same again to go on; a finished run exits at once.
# Five minutes before the time limit, SIGUSR1 makes the ranks save and stop.
#SBATCH --job-name=ringspan
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=16
#SBATCH --time=12:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
set -euo pipefail

# pmix is for Open MPI. MPICH takes --mpi=pmi2.
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" "${RINGSPAN:-$PWD/build/ringspan}" train \
    --dp "$SLURM_JOB_NUM_NODES" --resume "$@"
