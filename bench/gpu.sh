#!/usr/bin/env bash
# The GPU tests and benchmarks, most valuable first.
#
#   bench/gpu.sh [--full] [--rehearse] [FOLDER]
#
# The default needs only torch, Triton, Transformers and pytest, and its time limits add up to under 13 minutes.
# --full goes on to the whole test suite and every sweep, and needs the dev extra.
# --rehearse runs the same steps on a CPU, at small sizes.
#
# Logs and results go to FOLDER (default: outputs/gpu), which is packed into FOLDER.tar.gz after each step.
# A step that fails or runs out of time does not stop the others, but it fails the script.
set -uo pipefail
cd "$(dirname "$0")/.."

full="" rehearse="" out=outputs/gpu
for argument; do
  case $argument in
    --full) full=1 ;;
    --rehearse) rehearse=1 ;;
    -*) echo "usage: bench/gpu.sh [--full] [--rehearse] [FOLDER]" >&2 && exit 2 ;;
    *) out=${argument%/} ;;
  esac
done
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

cores=$(env -u OMP_NUM_THREADS nproc) # which that variable would cap
if [ "$rehearse" ]; then
  export CUDA_VISIBLE_DEVICES=""
  patience=10 workers=$cores
  small_verify="--schedule dpo"
  small_heads="--head small --vocab 512 --tokens 16 --dtype float32 --rounds 1"
  small_step="--lengths equal --layers 1 --pairs 1 --rounds 1"
else
  # A test at a real head's size takes up to 13 GiB, which bounds how many run at once.
  workers=$(python -c 'import os, sys, torch
torch.cuda.is_available() or sys.exit("bench/gpu.sh needs a GPU, or --rehearse")
print(max(min(torch.cuda.mem_get_info()[0] // (13 * 2**30), os.cpu_count()), 1))') || exit
  patience=1 small_verify="" small_heads="" small_step=""
fi
mkdir -p "$out" && : >"$out/summary.txt" || exit
export out cores workers small_verify small_heads small_step

# Compiling takes most of the time, so each problem and dtype gets a process of its own.
verify() {
  python -c 'from fastpref._tools.verify.cases import DTYPES, GPU_PROBLEMS, PROBLEMS
import torch
for problem in PROBLEMS | (GPU_PROBLEMS if torch.cuda.is_available() else {}):
    print(*(f"{problem} {dtype}" for dtype in DTYPES), sep="\n")' |
    OMP_NUM_THREADS=1 xargs -L 1 -P $((cores < 3 * workers ? cores : 3 * workers)) \
      sh -c 'python -m fastpref verify --problem "$0" --dtype "$1" $small_verify --json "$out/verify-$0-$1.json"'
}

# Deals the tests out to several processes, so that pytest-xdist is not needed.
tests() {
  local shares status=0
  shares=$(mktemp -d)
  python -m pytest --collect-only -q "$@" >"$shares/all" || { status=1 && cat "$shares/all"; }
  grep -E '^[^ ]+::' "$shares/all" | split --elide-empty-files -n "r/$workers" - "$shares/share-" || status=1
  printf '%s\n' "$shares"/share-* | OMP_NUM_THREADS=1 xargs -d '\n' -n 1 -P "$workers" \
    sh -c 'xargs -a "$0" -d "\n" python -m pytest -v --tb=short -p no:cacheprovider' || status=1
  rm -r "$shares"
  return $status
}

# A later flag replaces an earlier one, so a rehearsal's sizes come last.
heads() { python -m fastpref bench "${@:2}" $small_heads --json "$out/$1.json"; }
whole_step() { python -m fastpref bench step "${@:2}" $small_step --json "$out/$1.json"; }

first_heads() {
  heads heads score dpo dpo-frozen
  local status=$?
  heads objectives rlpr rlpr-frozen gspo label gather replay --workspace-share 0.25 --peers trl && return $status
}
# Two heads store twice the logits' bytes, so this workspace holds a quarter of that.
two_heads() { heads "$1" top kl-score kl-frozen kl jsd-frozen jsd --workspace-share 0.5 "${@:2}"; }
export -f verify tests heads whole_step first_heads two_heads

# step NAME SECONDS COMMAND...
failed=0
step() {
  local name=$1 limit=$(($2 * patience)) began=$SECONDS verdict
  echo "== $name, for at most $limit s"
  timeout --kill-after=3 $limit bash -o pipefail -c '"$@"' - "${@:3}" >"$out/$name.log" 2>&1 &
  wait $! 2>/dev/null
  case $? in
    0) verdict=ok ;;
    124 | 137) verdict="OUT OF TIME" failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  tail -n 60 "$out/$name.log"
  printf '%-20s%5d s  %s\n' "$name" $((SECONDS - began)) "$verdict" >>"$out/summary.txt"
  tar -czf "$out.partial" -C "$(dirname "$out")" "$(basename "$out")" && mv "$out.partial" "$out.tar.gz" || failed=1
}
trap 'kill $! 2>/dev/null; exit 130' INT TERM

step verify 300 verify
step heads 135 first_heads
step two-heads 90 two_heads two-heads --peers trl liger
step gpu-tests 110 tests tests/kernels/test_gpu.py tests/kernels/test_triton_steps.py
step packed-attention 45 python -m pytest -v --tb=short tests/hf/test_packing_gpu.py
step step 75 whole_step step --loop plain --training full

if [ "$full" ]; then
  # On a GPU the whole suite runs the compiled kernels.
  step all-tests 1500 tests -m "not hub" --ignore tests/kernels/test_compile_ahead.py --ignore tests/hf/test_distributed.py
  step other-heads 600 heads other-heads --head 0.5B 8B
  step objectives-peers 600 heads objectives-peers rlpr rlpr-frozen gspo sft gather replay reward --workspace-share 0.25
  step two-heads-peers 600 two_heads two-heads-peers
  step lean 90 heads lean dpo --workspace-mib 256 --peers trl
  step statistics 120 heads statistics --statistics --peers trl
  step softcap 120 heads softcap --softcap 30 --peers trl
  step padded 90 heads padded --scored 0.28 --peers trl
  step odd-vocabulary 120 heads odd-vocabulary --hidden 768 --vocab 50256 50257 --peers trl
  step tokens 300 heads tokens --tokens 256 1024 4096 20480 81920 --peers trl
  step trl-step 900 whole_step trl-step --lengths ultrafeedback equal
  step adapter 120 python bench/adapter.py
fi

echo "== summary; everything is in $out.tar.gz"
cat "$out/summary.txt"
exit $failed
