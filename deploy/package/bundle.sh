#!/usr/bin/env bash
# bundle.sh runtime|cuda ENVIRONMENT PREFIX BUILT_FILE [STRIP]
#
# Run by `cmake --install`. Makes the copy of BUILT_FILE in PREFIX independent of the conda
# ENVIRONMENT that built it, by adding the libraries it needs and their licences.
set -euo pipefail
shopt -s nullglob
export LC_ALL=C

readonly component=$1 environment=$2 prefix=$3 built=$4 strip=${5:-}
readonly private=$prefix/lib/baton licenses=$prefix/share/baton/licenses
# These must match the host: glibc and NVIDIA's driver.
readonly host_libraries='^(ld-linux.*|lib(c|dl|m|pthread|resolv|rt|util|cuda|nvidia-ml))\.so'
readonly header_only_packages=(cli11 libboost-headers nlohmann_json)

die() {
  echo "bundle.sh: $*" >&2
  exit 1
}

# Prints a top-level string of a conda package's record.
field() { sed -En "s/^ {2,4}\"$1\": \"(.*)\",?\$/\\1/p" "$2"; }

add_package_licenses() {
  local record=$1 name folder
  name=$(field name "$record")
  [[ ! -d $licenses/$name ]] || return 0
  folder=$(field extracted_package_dir "$record")/info/licenses
  # GCC's libraries have theirs in the environment.
  if [[ $name == libgcc || $name == libstdcxx ]]; then
    folder=$environment/share/licenses/gcc-libs
  fi
  [[ -d $folder ]] ||
    die "the licence of $name has left the package cache; delete ${record%/*/*} and build again"
  mkdir -p "$licenses/$name"
  cp -RL "$folder/." "$licenses/$name"
  echo "$name $(field version "$record") from conda-forge: $(field license "$record")" \
    >"$licenses/$name/PACKAGE"
}

# Where NVIDIA's installer, its Debian packages and its wheels put them.
add_nvidia_license() {
  local library=$1 name=${1##*/lib} found
  name=${name%%[.L]*} # cublas or nccl
  for found in "${library%/*}"/{..,../../..}/dist-info/nvidia_"$name"*/licenses/* \
    /usr/share/doc/lib"$name"*/copyright "${library%/*}"/{..,../../..}/EULA.txt; do
    if [[ -f $found ]]; then
      install -D --mode=644 "$found" "$licenses/$name/LICENSE"
      return
    fi
  done
  echo "bundle.sh: found no licence for $library; add it before you distribute this" >&2
}

add_licenses() {
  local file=$1 owner=${1%/*} record
  while [[ -n $owner && ! -d $owner/conda-meta ]]; do owner=${owner%/*}; done
  if [[ -z $owner ]]; then
    add_nvidia_license "$file"
  else
    record=$(grep -lF "\"${file#"$owner"/}\"" "$owner"/conda-meta/*.json) ||
      die "no package owns $file"
    add_package_licenses "${record%%$'\n'*}"
  fi
}

# Conda writes the environment's path into libraries, which would go on looking there for settings,
# certificates and plug-ins. They get /etc or nothing, padded with slashes to the same length.
forget_environment() {
  local pattern slashes=${environment//?//} nowhere=/nonexistent
  grep -qF "$environment" "$1" || return 0
  pattern=$(printf %s "$environment" | sed 's/[][\\.*^$|]/\\&/g')
  nowhere=$nowhere$slashes
  sed -i "s|$pattern/etc/|$slashes/etc/|g; s|$pattern|${nowhere:0:${#environment}}|g" "$1"
}

strip_if_asked() {
  if [[ -n $strip ]]; then
    "$environment/bin/x86_64-conda-linux-gnu-strip" --strip-unneeded "$1"
  fi
}

# add_library PATH [SUBFOLDER]: copies it under its real name, with a link under the name given.
declare -A copied
add_library() {
  local name=${1##*/} folder=$private/lib/${2:-} real
  real=$(realpath "$1")
  local copy=$folder/${real##*/}
  if [[ -z ${copied[$real]:-} ]]; then
    copied[$real]=1
    install -D "$real" "$copy"
    add_licenses "$real"
    # NVIDIA's libraries may be passed on only as they are.
    if [[ $real == "$(realpath "$environment")"/* ]]; then
      strip_if_asked "$copy"
      forget_environment "$copy"
    fi
  fi
  [[ $name == "${real##*/}" ]] || ln -sf "${real##*/}" "$folder/$name"
}

add_dependencies() {
  local listing name arrow path
  listing=$(env -u LD_LIBRARY_PATH -u LD_PRELOAD ldd "$1")
  while read -r name arrow path; do
    # UCX's modules need one another, but are added by name.
    if [[ $arrow != "=>" || $name =~ $host_libraries || $name == libuct_* ]]; then continue; fi
    # What both components need comes from `runtime`.
    if [[ $component == cuda && -e $environment/lib/$name && -e $private/lib/$name ]]; then
      continue
    fi
    path=${path% (0x*}
    [[ -f $path ]] || die "$1 needs $name, which was not found"
    add_library "$path"
  done <<<"$listing"
}

# UCX loads these from ucx/ beside libucs, and goes without those that do not load.
add_ucx_transports() {
  local name
  for name; do
    add_library "$environment/lib/ucx/libuct_$name.so.0" ucx
    add_dependencies "$environment/lib/ucx/libuct_$name.so.0"
  done
}

add_own_file() {
  local copy=$prefix/$1/${built##*/}
  add_dependencies "$built"
  strip_if_asked "$copy"
  # An RPATH, unlike a RUNPATH, also serves the libraries' own needs.
  "$environment/bin/patchelf" --force-rpath --set-rpath "\$ORIGIN/../lib/baton/lib" "$copy"
  forget_environment "$copy"
}

bundle_runtime() {
  local file name
  add_own_file bin
  add_ucx_transports cma ib ib_efa ib_mlx5 rdmacm
  install -D --mode=644 "$environment/etc/ucx/ucx.conf" "$private/etc/ucx/ucx.conf"
  # A provider works only with the libibverbs that it was built with.
  for file in "$environment"/lib/libibverbs/*.so; do add_library "$file"; done
  for name in "${header_only_packages[@]}"; do
    add_package_licenses "$environment/conda-meta/$name"-[0-9]*.json
  done
}

bundle_cuda() {
  local library folder
  add_own_file lib
  add_ucx_transports cuda ib_mlx5_gda
  # NCCL is loaded on first use. It lies beside cuBLASLt or among the system's libraries.
  for library in "${!copied[@]}"; do
    [[ $library == */libcublasLt.* ]] || continue
    for folder in "${library%/*}"{,/../../../lib} /usr/lib/x86_64-linux-gnu /usr/lib64; do
      if [[ -f $folder/libnccl.so.2 ]]; then
        add_library "$folder/libnccl.so.2"
        return
      fi
    done
  done
  echo "bundle.sh: found no NCCL, so tensor parallelism will need the host's" >&2
}

"bundle_$component"
