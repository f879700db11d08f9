#!/usr/bin/env bash
# Fills build/gpu with what run.sh cannot make without Rust or a network. It needs no GPU, and the
# folder can be copied to another machine.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/lib.sh
tools=$(venv gpu cmake==3.31.6 hatchling==1.33.0)
wheels=$(rmm_wheels)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
stage=$work/gpu

# A failed build must not leave an older one to be tested.
rm -rf build/gpu
cargo build --locked --release
mkdir "$work/binaries"
for file in libvralloc.so libvralloc_preload.so vralloc; do
    strip -o "$work/binaries/$file" "${CARGO_TARGET_DIR:-target}/release/$file"
done

# The install wants the static library, which is large and which no GPU test links.
touch "$work/binaries/libvralloc.a"
"$tools/bin/cmake" -S . -B "$work/cmake" -DVRALLOC_PREBUILT_DIR="$work/binaries" \
    -DCMAKE_INSTALL_PREFIX="$stage" -DCMAKE_INSTALL_LIBDIR=lib >/dev/null
"$tools/bin/cmake" --build "$work/cmake" --target install >/dev/null
rm "$stage/lib/libvralloc.a"

VRALLOC_BINARIES=$work/binaries "$tools/bin/pip" install --quiet --disable-pip-version-check \
    --no-build-isolation --no-compile --target "$stage/python" ./python
# These name this machine's folders.
rm -r "$stage"/python/{bin,vralloc-*.dist-info/direct_url.json}

install -D -m 644 -t "$stage/wheels" "$wheels"/*.whl
git describe --always --dirty >"$stage/commit" 2>/dev/null || echo unknown >"$stage/commit"
mkdir -p build
mv "$stage" build/gpu
echo "build/gpu holds $(du -sm build/gpu | cut -f1) MiB, built from $(cat build/gpu/commit)"
