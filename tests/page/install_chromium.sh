#!/usr/bin/env bash
# Unpacks headless Chromium, a font and the libraries that the host lacks, from the distribution's
# packages into .env/chromium. Needs no root, and changes nothing else on the host.
set -euo pipefail

prefix=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/.env/chromium
program=chromium-headless-shell
if "$prefix/bin/$program" --version &>/dev/null || command -v $program >/dev/null; then exit 0; fi

skip() {
  echo "$program is not on PATH and $1, so the page's tests will be skipped" >&2
  exit 0
}
command -v apt-get >/dev/null || skip "there is no apt"

rm -rf "$prefix"
work=$prefix/download
mkdir -p "$prefix/bin" "$work/lists/partial" "$work/cache/archives/partial"
trap 'rm -rf "$work"' EXIT
cd "$work/cache/archives"
options=(-qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
apt-get "${options[@]}" update
apt-cache "${options[@]}" show $program &>/dev/null || skip "the distribution has no such package"
# The packages that installing it would add.
mapfile -t packages < <(apt-get "${options[@]}" install --simulate --no-install-recommends $program |
  awk '$1 == "Inst" { print $2 }')
apt-get "${options[@]}" download "${packages[@]}" fonts-dejavu-core
for package in ./*.deb; do dpkg-deb --extract "$package" "$prefix/files"; done

cat >"$prefix/fonts.conf" <<'END'
<fontconfig>
  <dir prefix="relative">files/usr/share/fonts</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
  <alias><family>system-ui</family><prefer><family>DejaVu Sans</family></prefer></alias>
</fontconfig>
END
cat >"$prefix/bin/$program" <<'END'
#!/bin/sh
prefix=$(dirname "$0")/..
libraries=$prefix/files/usr/lib/x86_64-linux-gnu
export LD_LIBRARY_PATH="$libraries:$libraries/pulseaudio:$prefix/files/lib/x86_64-linux-gnu"
export FONTCONFIG_FILE="$prefix/fonts.conf"
exec "$prefix/files/usr/lib/chromium/chromium-headless-shell" "$@"
END
chmod +x "$prefix/bin/$program"
"$prefix/bin/$program" --version
