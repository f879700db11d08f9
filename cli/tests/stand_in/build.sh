#!/usr/bin/env bash
# Usage: build.sh FOLDER
# Builds the stand-in drivers as c_tests/stand_ins/build.sh does, each with front.c before it.
set -euo pipefail
out=$(realpath -m "${1:?usage: build.sh FOLDER}")
here=$(dirname "$0")
stand_ins=$here/../../../c_tests/stand_ins
cc=${CC:-cc}

"$stand_ins/build.sh" "$out/behind"
for library in "$out"/behind/*/lib*.so.*; do
    name=${library#"$out/behind/"}
    folder=$out/${name%/*}
    [[ $name == hip* ]] && vendor=HIP || vendor=CUDA
    mkdir -p "$folder"
    # The stand-in has the name that the front must take. So the front is linked to an empty library
    # of another name, which a link to the stand-in then replaces.
    rm -f "$folder/libbehind.so"
    "$cc" -shared -x c /dev/null -o "$folder/libbehind.so"
    "$cc" -std=gnu11 -Wall -Wextra -shared -fPIC -pthread "-D$vendor" -I"$stand_ins" "$here/front.c" \
        -o "$out/$name" -L"$folder" -Wl,--no-as-needed -lbehind
    ln -sf "$library" "$folder/libbehind.so"
done
