#!/usr/bin/env bash
# Everything that needs a GPU: tests, compute-sanitizer and benchmarks. It uses no network.
#
#   scripts/gpu_check.sh [KEY=VALUE ...]    the overrides go to the training run and the step benchmark
#
# PYTHON, BATCH (12) and STEPS (100) can be set. Each stage has a time limit, and together they stay under 9 minutes.
# A stage that fails does not stop the others. Without a GPU, the GPU tests are skipped and that is all.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
batch=${BATCH:-12} steps=${STEPS:-100} failed=()
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

stage() { # name, seconds, command
    local name=$1 limit=$2 start=$SECONDS
    shift 2
    printf '\n=== %s\n' "$name"
    timeout --kill-after=3 "$limit" "$@" || failed+=("$name")
    echo "--- $((SECONDS - start)) of $limit s"
}

sanitize() { # tool, seconds, tests
    local only_ours=() kernel
    for kernel in pool_forward pool_backward suppress best_ious match crop_masks; do
        only_ours+=(--kernel-name "kne=$kernel")
    done
    # Without torch's allocator, each tensor is an allocation of its own, whose ends the sanitizer knows.
    stage "compute-sanitizer $1" "$2" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
        compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no \
        "${only_ours[@]}" "$python" -m pytest -q -m gpu -k 'not 2_31 and not registered' "${@:3}"
}

stage "GPU tests" 100 "$python" -m pytest -q -m 'gpu and not slow'
if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    stage "doctor" 50 "$python" -m detkit doctor
    sanitize memcheck 60 tests/kernels/test_bad_input.py tests/kernels/test_parity.py
    sanitize racecheck 50 tests/kernels/test_parity.py
    stage "ops against torchvision's" 45 "$python" -m scripts.benchmark_ops --images "$batch"

    # The mask head's work grows with the proposals' quality, so the weights are trained a little before the race.
    recipe=(--config mask_rcnn_r50_fpn --data "$work/data" ops=cuda "train.batch_size=$batch" "$@")
    stage "inputs" 20 "$python" -m scripts.offline_inputs "$work"
    stage "training" 80 "$python" -m detkit train "${recipe[@]}" --out "$work/run" \
        "model.backbone.weights=$work/resnet50.pth" "train.max_steps=$steps" train.eval_every=1000 \
        'train.optimizer={type: adamw, lr: 2e-4}' train.schedule.warmup=0.1
    stage "step against torchvision's" 100 "$python" -m scripts.benchmark "${recipe[@]}" --only step --steps 15 \
        --warmup 5 --weights "$work/run/last.safetensors" "model.backbone.weights=$work/resnet50.pth"
else
    echo "There is no GPU, so nothing was measured."
fi

[ ${#failed[@]} -eq 0 ] || { printf '\nfailed: %s\n' "${failed[@]}"; exit 1; }
