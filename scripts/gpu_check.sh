#!/usr/bin/env bash
# Everything that needs a GPU: tests, compute-sanitizer and benchmarks. It uses no network.
#
#   scripts/gpu_check.sh [KEY=VALUE ...]    the overrides go to the training runs and the benchmarks
#
# PARTS ("checks speed sizes tensorrt"), PYTHON, BATCHES ("2 12") and STEPS (100) can be set. The part `sizes` trains on the
# dataset folders in SETS, for MINUTES (1) each, and needs the pretrained weights in the hub's and in torch's cache.
# Each stage has a time limit, and those of one part, with one dataset, stay under 10 minutes. A stage that fails does
# not stop the others. Without a GPU, nothing is run.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
parts=${PARTS:-checks speed sizes tensorrt} batches=${BATCHES:-2 12} steps=${STEPS:-100} failed=()
sets=${SETS:-} minutes=${MINUTES:-1} overrides=("$@")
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
    for kernel in pool_forward pool_backward batched_nms best_ious match crop_masks; do
        only_ours+=(--kernel-name "kne=$kernel")
    done
    # Without torch's allocator, each tensor is an allocation of its own, whose ends the sanitizer knows.
    stage "compute-sanitizer $1" "$2" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
        compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no \
        "${only_ours[@]}" "$python" -m pytest -q -m gpu -k 'not 2_31 and not registered' "${@:3}"
}

train() { # name, seconds, overrides
    stage "training: $1" "$2" "$python" tools/train.py "${recipe[@]}" --out "$work/$1" "train.max_steps=$steps" \
        train.eval_every=1000 'train.optimizer={type: adamw, lr: 2e-4}' train.schedule.warmup=0.1 "${@:3}"
}

checks() {
    stage "GPU tests" 130 "$python" -m pytest -q -m 'gpu and not slow'
    sanitize memcheck 60 tests/ops/cuda/test_bad_input.py tests/ops/cuda/test_parity.py
    sanitize racecheck 50 tests/ops/cuda/test_parity.py
    stage "ops against torchvision's" 45 "$python" -m scripts.benchmark_ops --images 12
    # The main job as a user has it: the graphs' check, the replayed steps, and the scores.
    train fast 180 train.batch_size=2 fast_paths=always
    stage "evaluation" 40 "$python" tools/eval.py --checkpoint "$work/fast/last.safetensors" --json
    stage "doctor" 50 "$python" -m detkit doctor
}

speed() {
    # The mask head's work grows with the proposals' quality, so the weights are trained a little before the races.
    train plain 70 train.batch_size=12 fast_paths=off
    local race=("$python" -m scripts.benchmark "${recipe[@]}" --weights "$work/plain/last.safetensors" --warmup 5) batch
    for batch in $batches; do
        stage "steps of $batch images" 170 "${race[@]}" --only paths --steps 15 "train.batch_size=$batch"
    done
    stage "latency" 150 "${race[@]}" --only latency --steps 50
}

sizes() { # `default` is the COCO-trained detector, which a size has to beat
    local dataset size
    [ -n "$sets" ] || printf '\nSETS names no dataset, so no size is trained.\n'
    for dataset in $sets; do
        for size in default nano small medium large; do
            stage "$size on $dataset" $((minutes * 60 + 55)) "$python" -m scripts.benchmark_accuracy "$dataset" \
                --sizes "$size" --seeds 0 --set "train.max_minutes=$minutes" "${overrides[@]}"
        done
    done
}

tensorrt() { # exporting builds an engine to compare it with PyTorch, and the benchmark builds another
    if ! "$python" -c 'import onnx, onnxruntime, onnxscript, tensorrt'; then
        printf '\nTensorRT or the onnx extra is not installed, so no engine is built.\n'
        return
    fi
    stage "TensorRT tests" 130 "$python" -m pytest -q -m gpu tests/onnx
    train deployed 50 train.batch_size=4 fast_paths=off
    local weights=$work/deployed/last.safetensors file=$work/half.onnx
    stage "export" 220 "$python" -m detkit export --checkpoint "$weights" --out "$file" --input-size 800 1344 --half
    stage "TensorRT against PyTorch" 170 "$python" -m scripts.benchmark_onnx "$weights" "$file" \
        "$work"/data/images/val_* --runtimes tensorrt
}

if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    export DETKIT_CACHE=$work/cache  # so that the kernels are compiled here
    recipe=(--config mask_rcnn_r50_fpn --data "$work/data" ops=cuda "model.backbone.weights=$work/resnet50.pth" "$@")
    stage "inputs" 20 "$python" -m scripts.offline_inputs "$work"
    for part in $parts; do
        case $part in
            checks | speed | sizes | tensorrt) "$part" ;;
            *) failed+=("the unknown part $part") ;;
        esac
    done
else
    echo "There is no GPU, so nothing was measured."
fi

[ ${#failed[@]} -eq 0 ] || { printf '\nfailed: %s\n' "${failed[@]}"; exit 1; }
