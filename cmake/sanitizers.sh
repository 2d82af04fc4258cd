# shellcheck shell=bash
# `./dev sanitize` and `./dev fuzz`. Sourced by ./dev, which sets `root`.
: "${root:?}"

# Those that start threads. gRPC comes prebuilt and hides its threads' order, so none links it.
readonly threaded_tests=(router_test engine_test group_test transfer_test http_test)

# Builds the targets of a CMake preset into build-PRESET, and prepares to run them.
build_sanitized() {
  local preset=$1
  shift
  ensure_environment build environment.yml
  ensure_environment sanitizer tests/sanitizer-environment.yml
  configure_ucx
  ensure_xgrammar
  cd "$root" || exit
  .env/build/bin/cmake --preset "$preset" --log-level=WARNING
  .env/build/bin/cmake --build "build-$preset" --parallel "$(nproc)" --target "$@"
  PATH=$PATH:$root/.env/sanitizer/bin
  # Protobuf's inline code marks spare capacity as poisoned, and its prebuilt code never unmarks it.
  export ASAN_OPTIONS=allow_user_poisoning=0:detect_container_overflow=0:${ASAN_OPTIONS:-}
  export UBSAN_OPTIONS=print_stacktrace=1:${UBSAN_OPTIONS:-}
} >&2

sanitize_addresses() {
  local reports=$root/build-address/reports status=0
  build_sanitized address all
  ensure_environment test tests/environment.yml
  # A test can pass although one of its servers has failed, so reports are gathered as files.
  rm -rf "$reports"
  mkdir "$reports"
  ASAN_OPTIONS+=":log_path='$reports/report'"
  UBSAN_OPTIONS+=":log_path='$reports/report'"
  if (($# == 0)); then
    .env/build/bin/ctest --test-dir build-address --parallel "$(nproc)" --output-on-failure ||
      status=$?
    set -- tests/{e2e,fuzz,gguf,grammar,router,services,worker} --numprocesses=2 --dist=loadfile
  fi
  BATON_TEST_BINARY=$root/build-address/bin/baton .env/test/bin/python -m pytest "$@" || status=$?
  if tail --verbose --lines=+1 "$reports"/* 2>/dev/null; then die "see the reports in $reports"; fi
  return "$status"
}

sanitize_threads() {
  local test
  build_sanitized thread "${threaded_tests[@]}"
  # Some tests end their child processes with a signal, which would hide a late exit status.
  export TSAN_OPTIONS=halt_on_error=1:${TSAN_OPTIONS:-}
  for test in "${threaded_tests[@]}"; do "build-thread/test-bin/$test" --gtest_brief=1 "$@"; done
}

sanitize() {
  case ${1:-} in
    address) sanitize_addresses "${@:2}" ;;
    thread) sanitize_threads "${@:2}" ;;
    *) die "sanitize takes address or thread" ;;
  esac
}

# The corpus grows from run to run. An input that fails is written beside it.
fuzz() {
  local seconds=${1:-600} targets=("${@:2}") corpus=$root/build-address/corpus target
  build_sanitized address fuzz
  ensure_environment test tests/environment.yml
  .env/test/bin/python -m tests.fuzz.corpus "$corpus"
  if ((${#targets[@]} == 0)); then targets=("$corpus"/*/); fi
  for target in "${targets[@]}"; do
    target=$(basename "$target")
    build-address/test-bin/fuzz "--target=$target" "-max_total_time=$seconds" -timeout=10 \
      "-artifact_prefix=$corpus/$target-" "$corpus/$target"
  done
}
