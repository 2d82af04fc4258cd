# Clang, for libFuzzer and the sanitizers. `./dev fuzz` installs these into .env/sanitizer.
name: baton-sanitizer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22.1
  - clangxx=22.1
  - compiler-rt=22.1
  - lld=22.1
  - llvm-tools=22.1 # The symbolizer.
