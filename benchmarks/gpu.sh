#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout with ../shared beside it. The most valuable steps come first.
# Each is planned to take under 10 minutes on an H100, and resumes. The first four take about half an hour.
# Usage: [DATA=exact CIFAR-10] [OUT=runs] benchmarks/gpu.sh [STEP]...
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs}
rows() { python -m benchmarks.rows "$@" --data "${DATA:-../shared/data/cifar10}" --out "$out"; }

tests() { python -m pytest -q tests/test_cuda.py; }
paper() { rows attack paper fast; }
quick-rows() { rows attack gpu plain fast yopo free --no-confirm; }
peers() {
  python -m benchmarks.attack_speed --model "$out/paper/models/fast" --device cuda
  python -m benchmarks.training_speed gpu pgd-at trades fast free yopo
}
pgd-at() { rows attack gpu pgd-at --no-confirm; }
mnist() { python -m benchmarks.attack_speed trades_mnist-Linf --n 10000 --protocols adaptive --alone --device cuda; }
speedruns() {
  rows attack cpu speedrun-long
  rows attack gpu speedrun-short speedrun
}
wide() {
  out=$out/wide rows train gpu fast --set architecture=wrn-28-10 --set epochs=5
  python -m benchmarks.scaling "$out/wide/gpu/models/fast" 10000
}

[ $# -gt 0 ] || set -- tests paper quick-rows peers pgd-at mnist speedruns wide \
  $(python -c "from zoo.methods import TABLE_1; print(*(name for name in TABLE_1 if name != 'pgd-at'))")
for step; do
  if declare -F "$step" >/dev/null; then "$step"; else rows attack gpu "$step" --no-confirm; fi
done
