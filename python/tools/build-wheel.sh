#!/usr/bin/env bash
# Usage: build-wheel.sh [TORCH_VERSION...]
# Builds the manylinux_2_28 wheel into dist/ and prints its path. It carries a shim for each of those
# releases of PyTorch, by default all in torch-versions.txt.
# Needs Rust, g++ 10 or later and Python 3; the rest comes from PyPI.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/lib.sh

torch_versions=${*:-$(<python/tools/torch-versions.txt)}
tools=$(venv wheel auditwheel==6.8.2 patchelf==0.19.3.0)
toolkit=$(cuda_toolkit)
portable=$(packaging/build-portable.sh)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

cp "$portable"/{libvralloc.so,libvralloc_preload.so,vralloc} "$stage"
python3 packaging/licences.py >"$stage/LICENSE-THIRD-PARTY"
xargs -n 1 -P "$(nproc)" bash -ec \
    'source .ci/lib.sh; torch=$(torch_headers "$2"); python3 python/tools/prebuild_shim.py "$2" "$torch" "$0" "$1"' \
    "$toolkit/include" "$stage" <<<"$torch_versions"

VRALLOC_BINARIES=$stage "$tools/bin/pip" wheel --quiet --disable-pip-version-check --wheel-dir "$stage/plain" ./python >&2
# It checks every symbol's version before it tags the wheel. The excluded libraries are loaded first at run time.
PATH=$tools/bin:$PATH auditwheel repair --plat "manylinux_2_28_$(uname -m)" --only-plat \
    --exclude 'libc10*' --exclude 'libtorch*' --exclude 'libvralloc*' --wheel-dir "$stage/tagged" "$stage"/plain/*.whl >&2
mkdir -p dist
cp "$stage"/tagged/*.whl dist
realpath "dist/$(basename "$stage"/tagged/*.whl)"
