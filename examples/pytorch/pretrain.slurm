#!/bin/bash
# Pretrains until the run is finished, over as many jobs as that takes. Its arguments are those of `transformers pretrain`:
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 64 --time 24:00:00 pretrain.slurm --total_batch_size 128 ...
#
# PROCESSES_PER_NODE is by default one for each GPU. Raise the 300 and the 240 if a checkpoint takes longer to save.
#SBATCH --job-name=pretrain
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# The time limit is near. This signal goes to the job's steps, and not to this script.
trap 'is_out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# The job is cancelled or preempted, and Slurm decides whether it runs again. The script must outlast the save.
trap : TERM

patience=(--shutdown_timeout 240)
if [[ $(torchrun --help) != *shutdown_timeout* ]]; then
    echo "This torch allows a save only 30 seconds before the time limit. For longer, install torch 2.13." >&2
    patience=()
fi

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "${PROCESSES_PER_NODE:-gpu}" \
    --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" --rdzv_endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --max_restarts 3 "${patience[@]}" --no_python transformers pretrain "$@" &
step=$!

# A trap ends `wait` early.
while kill -0 "$step" 2> /dev/null; do wait "$step"; done
wait "$step"
status=$?

if [[ $status != 0 && -n $is_out_of_time ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
