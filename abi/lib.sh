# shellcheck shell=bash
# What check.sh and regenerate.sh share. Source this file from the repository's root.
source .ci/lib.sh

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# generate: writes vralloc.h and symbols.txt to $work. It only parses the source, so it is quick.
generate() {
    local cbindgen
    cbindgen=$(cargo_tool cbindgen 0.29.4)
    # With src/ffi alone as its input, no constant of another module reaches the header.
    "$cbindgen" --quiet --config cbindgen.toml --output "$work/vralloc.h" src/ffi/mod.rs
    cc -E -P "$work/vralloc.h" | grep -oP '\bvralloc_\w+(?=\()' | LC_ALL=C sort >"$work/symbols.txt"
}

# build: makes a release build, and sets library_dir to its folder.
build() {
    cargo build --locked --release --workspace
    library_dir=$(realpath "${CARGO_TARGET_DIR:-target}/release")
}

# list_surface: writes that build's options, flags, JSON keys and other names to $work/surface.txt.
list_surface() {
    python3 -B abi/surface . "$library_dir" >"$work/surface.txt"
}
