# shellcheck shell=bash
# Functions that install the tools of the CI steps and packaging scripts. Source this file.
# Results go to standard output and progress to standard error, so `x=$(venv ...)` works.

shopt -s inherit_errexit

export VRALLOC_CACHE=${VRALLOC_CACHE:-$HOME/.cache/vralloc}
mkdir -p "$VRALLOC_CACHE"

die() {
    echo "error: $*" >&2
    exit 1
}

# apt_install PACKAGE...: installs those of the Debian packages that are missing.
apt_install() {
    local package to_install=()
    for package; do
        [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            to_install+=("$package")
    done
    ((${#to_install[@]})) || return 0
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update >&2
    "${apt[@]}" install -y --no-install-recommends "${to_install[@]}" >&2
}

# venv NAME PACKAGE==VERSION...: prints the folder of a cached virtual environment.
# It is made again when the list of packages changes.
venv() {
    local folder=$VRALLOC_CACHE/venv-$1
    shift
    (
        flock 9
        [[ $(cat "$folder/packages" 2>/dev/null) == "$*" ]] && exit
        python3 -m venv --clear "$folder"
        "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
        echo "$*" >"$folder/packages"
    ) >&2 9>"$folder.lock"
    echo "$folder"
}

# site_packages VENV: prints the folder that holds its packages.
site_packages() {
    "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

# cuda_toolkit: prints the root of a CUDA 13.0 toolkit with bin/nvcc, include/ (CCCL is in
# include/cccl) and the shared and static runtime in lib/. It has no driver and no libcuda stub.
cuda_toolkit() {
    local folder root
    folder=$(venv cuda nvidia-cuda-{nvcc,crt}==13.0.88 nvidia-nvvm==13.0.88 \
        nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85)
    root=$(site_packages "$folder")/nvidia/cu13
    # Wheels cannot hold links, and nvcc and CMake look for these two.
    [[ -e $root/lib64 ]] || ln -s lib "$root/lib64"
    [[ -e $root/lib/libcudart.so ]] || ln -s libcudart.so.13 "$root/lib/libcudart.so"
    echo "$root"
}

RMM_VERSION=26.10.0
RMM_LIBRARIES=("librmm-cu13==$RMM_VERSION" rapids-logger==0.3.0)

# rmm_packages: prints the folder that holds librmm/ and rapids_logger/, each with include/ and
# lib64/. RMM's own CCCL is in librmm/include/rapids.
rmm_packages() {
    local folder
    folder=$(venv rmm "${RMM_LIBRARIES[@]}")
    site_packages "$folder"
}

# rmm_wheels: prints a folder with the wheels of those libraries and of RMM's Python package.
rmm_wheels() {
    local folder=$VRALLOC_CACHE/wheels-rmm wanted=("${RMM_LIBRARIES[@]}" "rmm-cu13==$RMM_VERSION")
    (
        flock 9
        [[ $(cat "$folder/packages" 2>/dev/null) == "${wanted[*]}" ]] && exit
        rm -rf "$folder"
        python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
            --dest "$folder" "${wanted[@]}"
        echo "${wanted[*]}" >"$folder/packages"
    ) >&2 9>"$folder.lock"
    echo "$folder"
}

# torch_headers VERSION: prints a folder with the include/ of that PyTorch and what a shim links to.
torch_headers() {
    local folder=$VRALLOC_CACHE/torch-$1
    (
        flock 9
        [[ -d $folder/torch ]] && exit
        apt_install unzip
        rm -rf "$folder"
        python3 -m pip download --quiet --disable-pip-version-check --no-deps --dest "$folder/new" "torch==$1"
        unzip -q "$folder"/new/*.whl -d "$folder/new" 'torch/include/*' 'torch/lib/libc10*' torch/lib/libtorch_cpu.so
        mv "$folder/new/torch" "$folder"
        rm -r "$folder/new"
    ) >&2 9>"$folder.lock"
    echo "$folder/torch"
}

# cargo_tool NAME VERSION: prints the path of a cached program from crates.io.
cargo_tool() {
    local root=$VRALLOC_CACHE/$1-$2
    # Unoptimised, since these tools take far longer to build than to run.
    [[ -x $root/bin/$1 ]] ||
        cargo install --quiet --locked --debug --config profile.dev.debug=false \
            --root "$root" --version "$2" "$1" >&2
    echo "$root/bin/$1"
}

# hip_headers: prints the folder that holds hip/hip_runtime_api.h of ROCm 7.1, which Triton ships.
hip_headers() {
    local folder
    folder=$(venv hip triton==3.6.0)
    echo "$(site_packages "$folder")/triton/backends/amd/include"
}

# conda_env NAME PACKAGE=VERSION...: like venv, for packages from conda-forge. Needs micromamba.
conda_env() {
    local folder=$VRALLOC_CACHE/conda-$1
    shift
    (
        flock 9
        [[ $(cat "$folder/packages" 2>/dev/null) == "$*" ]] && exit
        command -v micromamba >/dev/null || die "install micromamba, which fetches $*"
        rm -rf "$folder"
        micromamba create --quiet --yes --prefix "$folder" --override-channels -c conda-forge "$@"
        echo "$*" >"$folder/packages"
    ) >&2 9>"$folder.lock"
    echo "$folder"
}
