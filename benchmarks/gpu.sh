#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout with ../shared beside it. Each step resumes.
# Usage: benchmarks/gpu.sh [tests|training|evaluation|rows]...
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs}
train=../shared/data/cifar10-jpeg-train.parquet

tests() { python -m pytest -q -k cuda; }

# An epoch of PGD-10 takes 50,000 / (images per second).
training() { python -m benchmarks.training_speed gpu pgd-at trades fast free yopo; }

evaluation() {
  for network in preact-resnet18 wrn-28-10; do
    python -m leaderboard train fast --scale gpu --data $train --set architecture=$network --set epochs=5 --out "runs/$network"
    python -m benchmarks.scaling "runs/$network" 10000
  done
}

rows() {
  python -m leaderboard reproduce --scale gpu --data $train --test-data ../shared/data/cifar10-test-1000.npz --out "$out/gpu"
}

[ $# -gt 0 ] || set -- tests training evaluation rows
for step; do "$step"; done
