# shellcheck shell=bash
# `./dev fuzz`. Sourced by ./dev, which sets `root`.
: "${root:?}"

build_fuzzer() {
  ensure_environment build environment.yml
  ensure_environment sanitizer tests/sanitizer-environment.yml
  ensure_xgrammar
  .env/build/bin/cmake --preset address --log-level=WARNING
  .env/build/bin/cmake --build build-address --parallel "$(nproc)" --target fuzz
} >&2

# The corpus grows from run to run. An input that fails is written beside it.
fuzz() {
  local seconds=${1:-600} targets=("${@:2}") corpus=$root/build-address/corpus target
  cd "$root" || exit
  build_fuzzer
  ensure_environment test tests/environment.yml
  .env/test/bin/python -m tests.fuzz.corpus "$corpus"
  PATH=$PATH:$root/.env/sanitizer/bin
  # Protobuf's inline code marks spare capacity as poisoned, and its prebuilt code never unmarks it.
  export ASAN_OPTIONS=allow_user_poisoning=0:detect_container_overflow=0:${ASAN_OPTIONS:-}
  export UBSAN_OPTIONS=print_stacktrace=1:${UBSAN_OPTIONS:-}
  if ((${#targets[@]} == 0)); then targets=("$corpus"/*/); fi
  for target in "${targets[@]}"; do
    target=$(basename "$target")
    build-address/test-bin/fuzz "--target=$target" "-max_total_time=$seconds" -timeout=10 \
      "-artifact_prefix=$corpus/$target-" "$corpus/$target"
  done
}
