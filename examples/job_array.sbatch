#!/bin/bash
# Submit the shares, then the last step, which waits for all of them:
#
#   shares=$(sbatch --parsable --array=0-15 examples/job_array.sbatch)
#   sbatch --dependency=afterok:$shares examples/job_array.sbatch
#
# A share that fails can be submitted again alone (--array=7); it carries on from its checkpoints.
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G

if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then step=(--rank "$SLURM_ARRAY_TASK_ID"); else step=(--finish); fi

databundle preprocess --input "${INPUT:-data/}" --tokenizer 20B --output-prefix "${PREFIX:-out/corpus}" \
    --shard-size 1B --world-size "${SHARES:-16}" "${step[@]}"
