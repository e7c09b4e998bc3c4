#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout with ../shared beside it. Each step resumes.
# Usage: benchmarks/gpu.sh [tests|training|speedrun|evaluation|zoo|rows]...
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs}
train=../shared/data/cifar10-jpeg-train.parquet
data=(--data "$train" --test-data ../shared/data/cifar10-test-1000.npz)

tests() { python -m pytest -q tests/test_cuda.py; }

# An epoch of PGD-10 takes 50,000 / (images per second).
training() { python -m benchmarks.training_speed gpu pgd-at trades fast free yopo; }

speedrun() { python -m leaderboard reproduce speedrun-short speedrun fast --scale gpu "${data[@]}" --out "$out/gpu"; }

evaluation() {
  for network in preact-resnet18 wrn-28-10; do
    python -m leaderboard train fast --scale gpu --data $train --set architecture=$network --set epochs=5 --out "runs/$network"
    python -m benchmarks.scaling "runs/$network" 10000
  done
}

# The cpu-scale rows and studies, which take seconds each here. Without a GPU it works too, in hours.
zoo() {
  python -m leaderboard reproduce all --scale cpu "${data[@]}" --out "$out/cpu"
  for seed in 1 2; do
    python -m leaderboard reproduce fast pgd-at speedrun-short speedrun --scale cpu "${data[@]}" --seed $seed --out "$out/cpu-$seed"
  done
  for topic in masking overfitting tradeoff transfer soups; do
    python -m leaderboard study $topic --scale cpu "${data[@]}" --out "$out/cpu"
  done
  python -m leaderboard profile "$out/cpu/results"
}

rows() { python -m leaderboard reproduce --scale gpu "${data[@]}" --out "$out/gpu"; }

[ $# -gt 0 ] || set -- tests training speedrun evaluation zoo rows
for step; do "$step"; done
