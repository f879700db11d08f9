#!/usr/bin/env bash
# Usage: build.sh FOLDER
# Builds FOLDER/cuda/libcuda.so.1 and, if VRALLOC_HIP_INCLUDE names the folder that holds
# hip/hip_runtime_api.h, FOLDER/hip6/libamdhip64.so.6 and FOLDER/hip7/libamdhip64.so.7.
# Put one of those folders on LD_LIBRARY_PATH. CC and CFLAGS are honoured.
set -euo pipefail
out=${1:?usage: build.sh FOLDER}
here=$(dirname "$0")
read -ra flags <<<"-std=gnu11 -g -Wall -Wextra -Wno-unused-parameter -fPIC -fvisibility=hidden ${CFLAGS:-}"
cc=${CC:-cc}

mkdir -p "$out/core"
for part in control contexts streams events graphs memory memory_pools pages; do
    "$cc" "${flags[@]}" -c "$here/$part.c" -o "$out/core/$part.o"
done

# library FOLDER SONAME ARGUMENT...
library() {
    mkdir -p "$out/$1"
    "$cc" "${flags[@]}" -shared -pthread "-Wl,-Bsymbolic,-z,nodelete,-soname,$2" -o "$out/$1/$2" \
        "${@:3}" "$out"/core/*.o
    ln -sf "$2" "$out/$1/${2%.*}"
}

library cuda libcuda.so.1 "$here/cuda.c"
if [[ -n ${VRALLOC_HIP_INCLUDE:-} ]]; then
    for major in 6 7; do
        library "hip$major" "libamdhip64.so.$major" "-DROCM_MAJOR=$major" -D__HIP_PLATFORM_AMD__ \
            -isystem "$VRALLOC_HIP_INCLUDE" "$here/hip.c"
    done
fi
