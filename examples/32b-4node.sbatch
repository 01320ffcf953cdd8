#!/bin/bash
# cluster/32b-4node under Slurm. Not run on a cluster.
# From the repository's root: sbatch examples/32b-4node.sbatch [key=value ...]
# The hour before the time limit must hold a whole step and one checkpoint.
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0
#SBATCH --signal=TERM@3600 --requeue --open-mode=append
exec bash examples/slurm.sbatch cluster/32b-4node "$@"
