#!/usr/bin/env bash
# Unpacks promtool, which conda-forge lacks, from the distribution's package into .env/promtool.
# Needs no root, and changes nothing else on the host.
set -euo pipefail

prefix=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/.env/promtool
if [[ -x $prefix/bin/promtool ]] || command -v promtool >/dev/null; then exit 0; fi
if ! command -v apt-get >/dev/null; then
  echo "promtool is not on PATH, so its tests will be skipped" >&2
  exit 0
fi

mkdir -p "$prefix"
work=$(mktemp -d "$prefix/download.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache/archives/partial
apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
"${apt[@]}" update
# Since Debian 13 it has a package of its own.
"${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
dpkg-deb --extract ./*.deb files
install -D files/usr/bin/promtool "$prefix/bin/promtool"
