# Sourced by the scripts in tools/. Each need_* function gets what is missing, and uses no network
# when nothing is. Whatever is not a system package goes into .deps/, which git ignores.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
deps=$root/.deps
build=${QUARRY_BUILD:-$root/build}
export PATH=$deps/venv/bin:$PATH

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2 && exit 1; }
have() { command -v "$1" >/dev/null; }

# at_least PROGRAM VERSION
at_least() {
  have "$1" || return 1
  local found
  found=$("$1" --version | grep -Eo '[0-9]+(\.[0-9]+)+' | sed -n 1p)
  printf '%s\n' "$2" "$found" | sort --version-sort --check=quiet
}

# apt_install PACKAGE...: fails where there is no apt, or no right to use it.
apt_install() {
  have apt-get || return 1
  local sudo=()
  if ((EUID != 0)); then have sudo && sudo=(sudo) || return 1; fi
  say "installing $*"
  "${sudo[@]}" apt-get update -qq &&
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --yes --no-install-recommends "$@" >&2
}

# need_program PROGRAM DEBIAN_PACKAGE
need_program() { have "$1" || apt_install "$2" || die "$1 is missing: install the package $2"; }

pip_install() {
  need_program python3 python3
  if [[ ! -x $deps/venv/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv ||
      die "Python cannot make a virtual environment: install the package python3-venv"
    python3 -m venv "$deps/venv"
  fi
  say "installing $*"
  "$deps/venv/bin/pip" install --quiet "$@" >&2 || die "pip could not install $*"
  hash -r
}

# Another major version of a linter finds other things, so each is held to one.
need_linters() {
  need_program shellcheck shellcheck
  local pin
  for pin in clang-format==22.1.8 clang-tidy==22.1.8 ruff==0.17.8 mypy==2.5.0; do
    have "${pin%==*}" && [[ $("${pin%==*}" --version) == *"${pin#*==}"* ]] || pip_install "$pin"
  done
}

# NVIDIA's own wheels, with the links that make them look like an installed toolkit.
download_cuda() {
  pip_install --upgrade --target "$deps/nvidia" \
    nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-nvvm==13.0.88 \
    nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85 nvidia-nvtx==13.0.85 \
    nvidia-curand==10.4.0.35
  local toolkit=$deps/nvidia/nvidia/cu13
  ln -sfn lib "$toolkit/lib64"
  mkdir -p "$toolkit/targets"
  ln -sfn .. "$toolkit/targets/$(uname -m | sed s/aarch64/sbsa/)-linux"
  ln -sfn libcudart.so.13 "$toolkit/lib/libcudart.so"
  ln -sfn libcurand.so.10 "$toolkit/lib/libcurand.so"
  ln -sfn nvidia/nvidia/cu13 "$deps/cuda"
}

need_cuda() {
  local nvcc
  for nvcc in nvcc "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" "$deps/cuda/bin/nvcc" ''; do
    at_least "$nvcc" 12.8 && break
  done
  if [[ -z $nvcc ]]; then
    say "there is no CUDA Toolkit of 12.8 or later here"
    download_cuda
    nvcc=$deps/cuda/bin/nvcc
  fi
  # Started through a link, nvcc would look for the rest of the toolkit beside the link.
  nvcc=$(command -v "$nvcc")
  [[ $(realpath "$nvcc") != */nvcc ]] || nvcc=$(realpath "$nvcc")
  export PATH=${nvcc%/*}:$PATH
  # shellcheck disable=SC2034 # For the caller.
  cuda_include=$(nvcc -M -x cu /dev/null 2>/dev/null | sed -n 's|^ *\(.*\)/cuda_runtime.h.*|\1|p')
}

# conda_install FOLDER PACKAGE...
conda_install() {
  have micromamba || die "micromamba is missing: it installs packages from conda-forge"
  say "installing ${*:2}"
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${@:2}" >&2
}

# use_conda_toolchain CUDA_VERSION: builds from now on with conda-forge's CUDA and g++ 13, against
# glibc 2.28. Their folder is then $conda.
use_conda_toolchain() {
  conda=$deps/conda-$1
  [[ -x $conda/bin/nvcc ]] ||
    conda_install "$conda" "cuda-version=$1" cuda-nvcc cuda-cudart-dev cuda-nvtx-dev \
      libcurand-dev gcc_linux-64=13 gxx_linux-64=13 sysroot_linux-64=2.28 \
      spdlog gtest gmock cli11 nlohmann_json
  export CC=$conda/bin/x86_64-conda-linux-gnu-gcc CXX=$conda/bin/x86_64-conda-linux-gnu-g++
  export NVCC_CCBIN=$CXX PATH=$conda/bin:$PATH
  export PKG_CONFIG_LIBDIR=$conda/lib/pkgconfig:$conda/share/pkgconfig
  export LDFLAGS=-Wl,-rpath,$conda/lib,-rpath-link,$conda/lib # As activating the environment does.
}

# need_libraries PKG_CONFIG_NAME:DEBIAN_PACKAGE...
need_libraries() {
  local library missing=()
  for library; do
    local name=${library%:*}
    pkg-config --exists "$name" || [[ -d $root/subprojects/${name,,} ]] ||
      missing+=("${library#*:}")
  done
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}" ||
    say "Meson will fetch the sources in place of ${missing[*]}"
}

need_build_tools() {
  need_program "${CXX:-g++}" g++
  need_program git git
  need_program pkg-config pkg-config
  at_least meson 1.7 || pip_install 'meson>=1.7'
  at_least ninja 1.10 || pip_install ninja
  need_cuda
  need_libraries spdlog:libspdlog-dev CLI11:libcli11-dev nlohmann_json:nlohmann-json3-dev
}

need_test_tools() {
  need_build_tools
  [[ -d $root/subprojects/gtest ]] || need_libraries gtest:libgtest-dev gmock:libgmock-dev
  # The tests use the Python that runs Meson. That may be the system's, with its PyTorch and CuPy,
  # which would not see a package in the virtual environment.
  PYTHONPATH=$deps/pytest meson runpython -c 'import pytest' 2>/dev/null ||
    pip_install --upgrade --target "$deps/pytest" 'pytest>=7.3'
}

# RMM's C++ library, for the benchmark. Its folder is then $rmm_dir.
need_rmm() {
  local version=26.10
  local folder=$deps/rmm-$version
  rmm_dir=${QUARRY_RMM_DIR:-$folder/librmm}
  [[ -d $rmm_dir ]] ||
    pip_install --upgrade --no-deps --target "$folder" "librmm-cu13==$version.0" rapids-logger==0.3.0
}

# The oldest GPU of this machine, since code for one architecture builds several times faster than
# code for all. Without a GPU, the oldest that CUDA 13 has.
gpu_arch() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | sort -n |
    awk '/^[0-9]+$/ && !arch { arch = $0 } END { print arch ? arch : 75 }' || true
}

# configure [MESON_OPTION...]: sets the build folder up, or changes its options.
configure() {
  local log first=()
  [[ -f $build/build.ninja ]] || first=("-Dgpu_arch=$(gpu_arch)" -Dtests=disabled)
  say "configuring $build"
  log=$(meson setup --reconfigure "$build" "$root" "${first[@]}" "$@" 2>&1) || die "$log"
}

# compile [TARGET...]
compile() {
  say "building"
  ninja -C "$build" -j "$(nproc)" "$@" >&2
}
