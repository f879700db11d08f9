#!/usr/bin/env bash
# The benchmark builds, its arithmetic is right, and it measures vralloc on the stand-in driver. The
# PyTorch peer is left out, since its wheels are gigabytes.
source .ci/lib.sh
tools=$(venv lint ruff==0.17.8 mypy==2.5.0)
cuda=$(cuda_toolkit)
rmm=$(rmm_packages)
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

"$tools/bin/mypy" --strict --ignore-missing-imports bench/run.py bench/test_suite.py
"$tools/bin/mypy" --ignore-missing-imports bench/workloads/extra_workloads.py

PYTHONPATH=${cuda%/nvidia/cu13}:$rmm python3 bench/run.py build --allocators vralloc,async,cub,rmm-pool
# The folder must hold all its libraries when it is moved.
cp -r build/bench "$scratch/moved"
if ldd "$scratch"/moved/bin/{vralloc,cuda,cub,rmm} | grep -e 'not found' -e "$PWD"; then
    die "the built folder lacks a library"
fi

c_tests/stand_ins/build.sh "$scratch"
cc -shared -fPIC -Wall -Wextra -isystem "$cuda/include" bench/harness/stand_in_runtime.c \
    -L"$scratch/cuda" -lcuda -o "$scratch/cuda/runtime.so"
BENCH_FOLDER=$scratch/moved BENCH_STAND_IN=$scratch/cuda python3 -m unittest discover -s bench -p test_suite.py
