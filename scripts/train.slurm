#!/usr/bin/env bash
# Trains on several nodes:  sbatch scripts/train.slurm --config mask_rcnn_r50_fpn --data /data/coco
#
# The data and the working folder must have the same paths on every node. Change the lines below to suit the cluster.
#SBATCH --job-name=detkit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
# Two minutes before the time is up, SIGTERM makes the run save and exit. torchrun gives it 30 seconds.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# A job keeps its id when it is queued again, so it finds its run. To go on in a new job, set OUT to the run's folder.
srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$leader:29500" \
    -m detkit train --out "${OUT:-runs/job-$SLURM_JOB_ID}" --resume "$@"
