#!/bin/bash
#SBATCH --job-name=from-slurm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
srun python /examples/slurm/train.py
