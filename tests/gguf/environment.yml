# llama.cpp's own tools, as the reference for GGUF. `./dev` installs them into .env/gguf.
name: baton-gguf
channels:
  - conda-forge
  - nodefaults
dependencies:
  # This build uses the MKL that PyTorch does, so the two share its files.
  - llama.cpp=8646=cpu*
