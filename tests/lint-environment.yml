# Formatters and linters. `./dev lint` installs these into .env/lint.
name: baton-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22.1
  - clang-tools=22.1
  - clangdev=22.1 # Headers for the plug-in in cmake/lint/.
  - llvmdev=22.1
  - python>=3.12
  - ruff=0.16
  - mypy=1.20
  - types-pyyaml
  - shellcheck=0.11
