#!/usr/bin/env bash
# Usage: regenerate.sh [--freeze]
# Rewrites include/vralloc.h and abi/symbols.txt from src/ffi. At a release, --freeze also makes
# this interface the one in abi/frozen that later builds must keep, with its options, flags, JSON
# keys and Python names.
set -euo pipefail
cd "$(dirname "$0")/.."
source abi/lib.sh

[[ $* == "" || $* == --freeze ]] || die "usage: abi/regenerate.sh [--freeze]"
generate
cp "$work/vralloc.h" include/
cp "$work/symbols.txt" abi/
if [[ $* == --freeze ]]; then
    python3 abi/describe.py include/vralloc.h >"$work/interface.c"
    build
    list_surface
    cp include/vralloc.h "$work/interface.c" "$work/surface.txt" abi/frozen/
fi
