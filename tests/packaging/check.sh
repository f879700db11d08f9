#!/usr/bin/env bash
# Builds and runs a separate project against vralloc in each way that users get it, with the oldest
# CMake supported. Leaves an install in build/prefix.
set -euo pipefail
cd "$(dirname "$0")/../.."
source .ci/lib.sh

apt_install cpio g++ make ninja-build pkg-config rpm
old_cmake=$(venv cmake-oldest cmake==3.16.8)/bin/cmake
version=$(cargo pkgid --package vralloc | sed 's/.*[@#]//')
cargo_folder=$(realpath -m "${CARGO_TARGET_DIR:-target}")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r tests/packaging/consumer "$work/consumer"

# quietly COMMAND...: shows the output only if it fails.
quietly() {
    "$@" >"$work/log" 2>&1 || die "$(cat "$work/log")"$'\n'"failed: $*"
}

expect_version() {
    local printed
    printed=$("$@")
    [[ $printed == *"$version" ]] || die "$* printed '$printed', not $version"
}

expect_static() {
    [[ $(readelf --dynamic "$1") != *libvralloc.so* ]] || die "$1 needs the shared library"
    [[ $(nm --dynamic --defined-only "$1") == *vralloc_trim* ]] || die "$1 does not export its copy"
    expect_version "$1"
}

# consume NAME CMAKE_OPTION...
consume() {
    echo "-- $1"
    local build=$work/build-${1// /-}
    shift
    quietly "$old_cmake" -S "$work/consumer" -B "$build" "$@"
    quietly "$old_cmake" --build "$build"
    expect_version "$build/c_shared"
    expect_version "$build/cpp_shared"
    expect_static "$build/c_static"
}

# consume_prefix NAME PREFIX: also checks that the command finds the preload in that prefix.
consume_prefix() {
    consume "$1" -DCMAKE_PREFIX_PATH="$2" -DWANTED_VERSION="$version"
    expect_version "$2/bin/vralloc" --version
    [[ $("$2/bin/vralloc" run -- cat /proc/self/maps) == *"$2"/lib*/libvralloc_preload.so* ]] ||
        die "vralloc run did not load the preload of $2"
}

check_moved_prefix() {
    quietly "$old_cmake" -S . -B "$work/build" -DVRALLOC_CARGO_TARGET_DIR="$cargo_folder"
    quietly "$old_cmake" --build "$work/build"
    quietly "$old_cmake" --install "$work/build" --prefix "$work/first"
    rm -r "$work/build"
    mv "$work/first" "$work/moved"
    consume_prefix "moved prefix" "$work/moved"

    local refusal
    refusal=$("$old_cmake" -S "$work/consumer" -B "$work/build-too-new" \
        -DCMAKE_PREFIX_PATH="$work/moved" -DWANTED_VERSION=999 2>&1) || true
    [[ $refusal == *"version: $version"* ]] || die "find_package did not refuse version 999"
    refusal=$("$old_cmake" -S "$work/consumer" -B "$work/build-no-torch" \
        -DCMAKE_PREFIX_PATH="$work/moved" -DWANTED_COMPONENTS=torch 2>&1) || true
    [[ $refusal == *"find_package(Torch)"* ]] || die "find_package did not ask for Torch"
}

check_pkg_config() {
    echo "-- pkg-config"
    local -x PKG_CONFIG_PATH
    PKG_CONFIG_PATH=$(echo "$work"/moved/lib*/pkgconfig)
    expect_version pkg-config --modversion vralloc
    local shared static
    read -ra shared <<<"$(pkg-config --cflags --libs vralloc)"
    read -ra static <<<"$(pkg-config --cflags --libs --static vralloc)"
    static+=("$(pkg-config --variable=export_flags vralloc)")
    cc "$work/consumer/main.c" "${shared[@]}" -o "$work/pc_shared"
    cc "$work/consumer/main.c" "${static[@]/#-lvralloc/-l:libvralloc.a}" -o "$work/pc_static"
    LD_LIBRARY_PATH=$(pkg-config --variable=libdir vralloc) expect_version "$work/pc_shared"
    expect_static "$work/pc_static"
}

check_packages() {
    quietly packaging/build-packages.sh "$work/dist"
    mkdir "$work"/{tarball,deb,rpm}
    tar -xf "$work"/dist/*.tar.gz -C "$work/tarball" --strip-components=1
    dpkg-deb --extract "$work"/dist/*.deb "$work/deb"
    rpm2cpio "$work"/dist/*.rpm | cpio --quiet --extract --make-directories --directory "$work/rpm"
    [[ $(dpkg-deb --field "$work"/dist/*.deb Depends) == "libc6 (>= 2.28)" ]] ||
        die "the .deb depends on more than glibc 2.28"
    # CMake on Debian does not look in lib64.
    ln -s lib64 "$work/rpm/usr/lib"

    local format binaries
    for format in tarball deb/usr rpm/usr; do
        mapfile -t binaries < <(find "$work/$format" -type f -executable)
        ((${#binaries[@]} == 3)) || die "$format has the wrong binaries: ${binaries[*]}"
        grep -q cudarc "$work/$format/share/doc/vralloc/LICENSE-THIRD-PARTY"
        packaging/check-glibc.sh 2.28 "${binaries[@]}"
        consume_prefix "unpacked ${format%/usr}" "$work/$format"
    done
}

# RHEL 8's compiler and C library. The programs are run by that library's own loader.
check_oldest_system() {
    local tools sysroot program
    tools=$(conda_env rhel8 gxx_impl_linux-64=8.5.0 sysroot_linux-64=2.28)
    sysroot=$tools/x86_64-conda-linux-gnu/sysroot
    consume "GCC 8" -DCMAKE_PREFIX_PATH="$work/tarball" \
        -DCMAKE_C_COMPILER="$tools/bin/x86_64-conda-linux-gnu-gcc" \
        -DCMAKE_CXX_COMPILER="$tools/bin/x86_64-conda-linux-gnu-g++"
    local loader=("$sysroot/lib64/ld-linux-x86-64.so.2" --library-path "$sysroot/lib64:$tools/lib")
    for program in c_shared c_static cpp_shared; do
        expect_version "${loader[@]}" "$work/build-GCC-8/$program"
        expect_version env LD_PRELOAD="$work/tarball/lib/libvralloc_preload.so" \
            "${loader[@]}" "$work/build-GCC-8/$program"
    done
    expect_version "${loader[@]}" "$work/tarball/bin/vralloc" --version

    quietly "$tools/bin/x86_64-conda-linux-gnu-g++" -std=c++17 -Wall -Wextra -Werror -pthread \
        -I"$work/tarball/include" tests/cpp/basics.cpp -o "$work/basics" \
        -L"$work/tarball/lib" -Wl,-rpath,"$work/tarball/lib" -lvralloc
    quietly "${loader[@]}" "$work/basics"
}

# The repository is made from the files as they are now, so uncommitted changes are checked too.
check_git_url() {
    local git=(git --git-dir "$work/vralloc.git" --work-tree .)
    git init --quiet --bare --initial-branch main "$work/vralloc.git"
    "${git[@]}" add --all
    "${git[@]}" -c user.name=check -c user.email=check@example.invalid commit --quiet --message check
    consume "git URL" -DGIT_URL="file://$work/vralloc.git"
}

check_moved_prefix
check_pkg_config
check_packages
check_oldest_system
check_git_url
consume add_subdirectory -G Ninja -DSUBDIRECTORY="$PWD" \
    -DVRALLOC_CARGO_TARGET_DIR="$work/build-git-URL/_deps/vralloc-build/cargo"

mkdir -p build
rm -rf build/prefix
mv "$work/moved" build/prefix
