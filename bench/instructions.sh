#!/usr/bin/env bash
# Usage: instructions.sh [TRACE...]
# Counts the library's instructions for an allocation and its free in a warm replay, with Valgrind on
# the stand-in driver. The kinds are a stream that announces its captures, an ordinary one, and a pool
# for graphs, which is what a MemPool is.
set -euo pipefail
cd "$(dirname "$0")/.."
library=${LIBRARY_FOLDER:-$PWD/target/release}
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
[[ $# -gt 0 ]] || set -- bench/traces/*.csv.xz

c_tests/stand_ins/build.sh "$work" >/dev/null
cc -O2 -Iinclude bench/instructions.c -o "$work/replay" -L"$library" -lvralloc -L"$work/cuda" -lcuda
# Valgrind has too few addresses for a larger card.
export LD_LIBRARY_PATH=$library:$work/cuda STAND_IN_MEMORY_MIB=32000 STAND_IN_LAG=0 VRALLOC_CONF=strategy:pages
printf '%-20s %10s %10s %10s\n' trace announcing ordinary pool
for trace; do
    printf '%-20s' "$(basename "$trace" .csv.xz)"
    for kind in announcing ordinary pool; do
        profile=${PROFILES:-$work}/$kind.profile
        pairs=$(xz -dc "$trace" | valgrind --quiet --tool=callgrind --toggle-collect='counted_pass*' \
            --callgrind-out-file="$profile" "$work/replay" "$kind")
        # Self costs are the lines of figures that follow no call.
        awk -v pairs="$pairs" '/^c?ob=/ { id = $1; sub(/.*=/, "", id); if (/libvralloc|ld-linux/) ours[id] = 1 }
            /^ob=/ { counts = id in ours } /^calls=/ { getline; next } counts && /^[0-9+*-]/ { sum += $2 }
            END { printf " %10.0f", sum / pairs }' "$profile"
    done
    echo
done
