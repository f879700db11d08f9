#!/usr/bin/env bash
# The command on a terminal and on the HIP stand-ins, its report in real browsers, and the fuzz targets.
# `cargo test` covers the rest.
source .ci/lib.sh

cargo clippy --locked -p vralloc-fuzz --features libfuzzer -- -D warnings

apt_install chromium firefox-esr bsdutils
command -v npm >/dev/null || apt_install nodejs npm
cargo build --locked --workspace

headers=$(hip_headers)
VRALLOC_HIP_INCLUDE=$headers cargo test --locked --workspace --test suite -- --ignored check::on_rocm

# Progress shows only on a terminal, which `script` provides.
replay="target/debug/vralloc replay --device sim bench/traces/llama_generate.csv.xz"
screen=$(TERM=xterm script -qec "stty cols 80 rows 24; $replay" /dev/null </dev/null)
[[ $screen == *replaying*%*Efficiency* ]] || die "no progress was shown: $screen"

cd cli/tests/browser || exit
npm ci --no-audit --no-fund

# The bundled charting library is the pinned release, unchanged.
for file in dist/uPlot.iife.min.js dist/uPlot.min.css LICENSE; do
    cmp "node_modules/uplot/$file" "../../src/report/page/uplot/${file#dist/}"
done
BROWSER_NAME=chromium npm test
BROWSER_NAME=firefox npm test
