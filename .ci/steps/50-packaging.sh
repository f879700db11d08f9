#!/usr/bin/env bash
# Each way of installing the library, then the C++ headers and the examples against an install.
tests/packaging/check.sh
tests/cpp/run.sh build/prefix

# libtorch, in both ways and under the oldest and newest PyTorch.
tests/cpp/libtorch/run.sh "$(head -n 1 python/tools/torch-versions.txt)" -DCMAKE_PREFIX_PATH="$PWD/build/prefix" &
oldest=$!
tests/cpp/libtorch/run.sh "$(tail -n 1 python/tools/torch-versions.txt)" -DSOURCE="$PWD" \
    -DVRALLOC_PREBUILT_DIR="$(realpath "${CARGO_TARGET_DIR:-target}/release")"
wait "$oldest"
