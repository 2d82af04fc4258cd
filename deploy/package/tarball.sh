#!/usr/bin/env bash
# tarball.sh cpu|cuda BUILD_FOLDER OUT_FOLDER: packs a stripped installation, and prints its path.
set -euo pipefail

readonly flavor=$1 build=$2 out=$3

setting() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"; }

name=baton-$(setting CMAKE_PROJECT_VERSION)-linux-x86_64-$flavor
components=(runtime)
if [[ $flavor == cuda ]]; then components+=(cuda); fi

mkdir -p "$out"
stage=$(mktemp --directory "$out/stage.XXXXXX")
trap 'rm -rf "$stage"' EXIT
for component in "${components[@]}"; do
  DESTDIR='' "$(setting CMAKE_COMMAND)" --install "$build" --prefix "$stage/$name" --strip \
    --component "$component" >/dev/null
done
tar --create --gzip --file "$stage/archive" --directory "$stage" --sort=name \
  --owner=0 --group=0 --numeric-owner --mode=u+rw,go=rX "$name"
mv "$stage/archive" "$out/$name.tar.gz"
(cd "$out" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
