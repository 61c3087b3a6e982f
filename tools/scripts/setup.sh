# Sourced by the scripts in tools/. Each need_* function gets what is missing, and uses no network
# when nothing is. Whatever is not a system package goes into .deps/, which git ignores.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
deps=$root/.deps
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
  local pin
  for pin in clang-format==22.1.8 clang-tidy==22.1.8 ruff==0.17.8 mypy==2.5.0; do
    have "${pin%==*}" && [[ $("${pin%==*}" --version) == *"${pin#*==}"* ]] || pip_install "$pin"
  done
}
