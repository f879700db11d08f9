#!/usr/bin/env bash
# Checks that the header and the symbol list are fresh, that the library exports just that list,
# and that the frozen interface still holds: the C one, and all that abi/surface lists.
set -euo pipefail
cd "$(dirname "$0")/.."
source abi/lib.sh

generate
diff -u include/vralloc.h "$work/vralloc.h" || die "the header is stale: run abi/regenerate.sh"
diff -u abi/symbols.txt "$work/symbols.txt" || die "the symbol list is stale: run abi/regenerate.sh"

for name in $(cc -E -P include/vralloc.h | tr -d '\n' | grep -oP 'vralloc_\w+(?=\([^;]*\*stream\b)'); do
    grep -q "^#define $name " include/vralloc.h ||
        die "$name takes a stream: give it a per-thread wrapper in cbindgen.toml"
done

strict=(-Wall -Wextra -pedantic -Werror)
for streams in -U -D; do
    flags=("${strict[@]}" "${streams}CUDA_API_PER_THREAD_DEFAULT_STREAM" -fsyntax-only -Iinclude)
    cc -std=c99 "${flags[@]}" -Wstrict-prototypes abi/old_program.c
    c++ -std=c++11 "${flags[@]}" -xc++ - <<<'#include <vralloc.h>'
done
cc -std=c11 "${strict[@]}" -fsyntax-only -Iinclude abi/frozen/interface.c ||
    die "the header no longer keeps the interface in abi/frozen"
python3 abi/describe.py include/vralloc.h | awk -F '[(), ]+' '
    NR == FNR { frozen[$0]; if ($1 ~ /SIZE$/) size[$2] = $3; next }
    $1 == "FIELD" && !($0 in frozen) && $4 < size[$2] + 0 { print $2 "." $3; found = 1 }
    END { exit found }' abi/frozen/interface.c - ||
    die "a new field lies in padding, which older programs leave unset"

build
nm --dynamic --defined-only --format=just-symbols "$library_dir/libvralloc.so" | LC_ALL=C sort |
    diff -u abi/symbols.txt - || die "the library's exports differ from abi/symbols.txt"
[[ $(readelf --dynamic "$library_dir/libvralloc.so") == *"soname: [libvralloc.so.1]"* ]] ||
    die "the SONAME changed"

cc -std=c99 "${strict[@]}" -Iabi/frozen abi/old_program.c -o "$work/old_program" \
    -L"$library_dir" -lvralloc -Wl,-rpath,"$library_dir"
"$work/old_program"

list_surface
LC_ALL=C comm -23 abi/frozen/surface.txt "$work/surface.txt" >"$work/lost.txt"
[[ ! -s $work/lost.txt ]] || die "this held in the release, and no longer does:"$'\n'"$(<"$work/lost.txt")"
echo "The interface is unchanged or has only grown."
