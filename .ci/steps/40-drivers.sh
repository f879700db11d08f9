#!/usr/bin/env bash
# What `cargo test` leaves out of the C suite: the HIP stand-ins, sanitizers and the real ROCm runtime.
source .ci/lib.sh
VRALLOC_HIP_INCLUDE=$(hip_headers)
export VRALLOC_HIP_INCLUDE

cargo build --locked --package vralloc
out=$PWD/target/drivers
rm -rf "$out"

# suite FOLDER_OF_THE_DRIVER COMMAND...: prints the failures and the totals.
suite() {
    echo "== ${*:2} (${1##*/})"
    LD_LIBRARY_PATH=$1 "${@:2}" | grep -Ev '^(ok|skipped) '
}

c_tests/build.sh "$out" target/debug
c_tests/stand_ins/build.sh "$out"
cargo test --locked --workspace --test c_suite -- --ignored rocm
# As on a GPU: many tests to a process, each with its own copy of the library.
suite "$out/cuda" "$out/suite" -b 50 cuda trim
STAND_IN_LAG=32 suite "$out/cuda" "$out/soak" cuda 5
STAND_IN_LAG=32 suite "$out/hip6" "$out/soak" hip 3
STAND_IN_LAG=32 suite "$out/hip7" "$out/soak" hip 2

# Valgrind sees inside the library too. It is slow, so it gets the tests of the C boundary.
apt_install valgrind
suite "$out/cuda" valgrind --quiet --error-exitcode=9 "$out/suite" cuda \
    misuse_ any_address_ statistics_fill_ options_ describes_itself restored_ same_bytes_

# The library itself is not instrumented, but its heap and its copies to and from C are checked.
export CFLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
c_tests/build.sh "$out/sanitized" target/debug
c_tests/stand_ins/build.sh "$out/sanitized"
export ASAN_OPTIONS=detect_leaks=0
suite "" "$out/sanitized/suite" -b 20 host
suite "$out/sanitized/cuda" "$out/sanitized/suite" cuda

# ROCm 6.3 has every function that we look up, but for one that came with 7.1.
rocm=$(conda_env rocm hip-runtime-amd=6.3.3)
called=$(grep -oP '(?<=fn )hip\w+' --no-filename src/driver/{hip,queue}/api.rs | sort -u)
exported=$(nm --dynamic --defined-only "$rocm/lib/libamdhip64.so.6" | grep -oP ' \Khip\w+' | sort -u)
missing=$(comm -23 <(echo "$called") <(echo "$exported"))
[[ $missing == hipStreamGetId ]] || die "libamdhip64 6.3.3 lacks: $missing"
suite "$rocm/lib" "$out/suite" hip no_gpu
