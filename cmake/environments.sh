# shellcheck shell=bash
# The conda-forge environments under .env/. Sourced by ./dev, which sets `root`.
: "${root:?}"

readonly micromamba_release=https://github.com/mamba-org/micromamba-releases/releases/download
readonly micromamba_version=2.9.0-0
readonly micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

die() {
  echo "dev: $*" >&2
  exit 1
}

install_micromamba() {
  local target=$1
  local url=${BATON_MICROMAMBA_URL:-$micromamba_release/$micromamba_version/micromamba-linux-64}
  echo "Installing micromamba $micromamba_version into ${target%/*}" >&2
  mkdir -p "${target%/*}"
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --retry 3 --output "$target.part" "$url"
  else
    wget --quiet --output-document "$target.part" "$url"
  fi || die "cannot download $url; put micromamba, mamba or conda on PATH instead"
  if [[ $(sha256sum <"$target.part") != "$micromamba_sha256  -" ]]; then
    rm "$target.part"
    die "$url does not have the expected SHA-256"
  fi
  chmod +x "$target.part"
  mv "$target.part" "$target"
}

# Creates the environment `prefix` from `file`, with the first package manager found.
create_environment() {
  local prefix=$1 file=$2
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$prefix" --file "$file"
  elif command -v mamba >/dev/null; then
    mamba env create --yes --quiet --prefix "$prefix" --file "$file"
  elif command -v conda >/dev/null; then
    conda env create --yes --quiet --prefix "$prefix" --file "$file"
  else
    local own=$root/.env/micromamba
    [[ -x $own/micromamba ]] || install_micromamba "$own/micromamba"
    "$own/micromamba" create --yes --quiet --root-prefix "$own" --prefix "$prefix" --file "$file"
  fi
}

# Makes .env/NAME match FILE. A copy of the file marks a finished installation.
ensure_environment() {
  local prefix=$root/.env/$1 file=$root/$2
  if [[ -f $prefix/installed.yml && $(<"$prefix/installed.yml") == "$(<"$file")" ]]; then return; fi
  [[ $(uname -sm) == "Linux x86_64" ]] || die "Baton builds on x86-64 Linux, not $(uname -sm)"
  echo "Installing $2 from conda-forge into .env/$1" >&2
  rm -rf "$prefix"
  create_environment "$prefix" "$file" >&2 || die "cannot install $2"
  cp "$file" "$prefix/installed.yml"
}

# Unpacks XGrammar's source package into .env/xgrammar. pip finds it, and checks its SHA-256.
ensure_xgrammar() {
  local prefix=$root/.env/xgrammar file=$root/worker/sampling/requirements.txt
  if [[ -f $prefix/installed.txt && $(<"$prefix/installed.txt") == "$(<"$file")" ]]; then return; fi
  echo "Fetching XGrammar's source from PyPI into .env/xgrammar" >&2
  rm -rf "$prefix"
  mkdir -p "$prefix"
  "$root/.env/build/bin/python" -m pip download --quiet --no-deps --require-hashes \
    --requirement "$file" --dest "$prefix" >&2 || die "cannot download XGrammar"
  tar --extract --touch --strip-components=1 --file "$prefix"/*.tar.gz --directory "$prefix"
  cp "$file" "$prefix/installed.txt"
}

# As it loads, UCX spends 0.4 s hooking the memory allocators, for caches that Baton turns off. That
# is before any code of ours runs, so only its own configuration file can stop it.
configure_ucx() {
  local file=$root/.env/build/etc/ucx/ucx.conf setting=UCX_MEM_EVENTS=n
  if grep --quiet --line-regexp "$setting" "$file"; then return; fi
  # A new file, since the old one is a hard link into the package manager's cache.
  printf '%s\n\n%s\n' "$setting" "$(<"$file")" >"$file.new"
  mv "$file.new" "$file"
}

# Whether this nvcc belongs to a toolkit that is new enough: 12.9 or later.
is_recent_nvcc() {
  [[ $("$1" --version 2>/dev/null) =~ release\ ([0-9]+)\.([0-9]+) ]] &&
    ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 1209))
}

# Prints the path of the host's nvcc, or else of one installed from conda-forge.
find_nvcc() {
  local nvcc
  for nvcc in "$(command -v nvcc)" "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
    if is_recent_nvcc "$nvcc"; then
      echo "$nvcc"
      return
    fi
  done
  ensure_environment cuda kernels/cuda/environment.yml
  echo "$root/.env/cuda/bin/nvcc"
}
