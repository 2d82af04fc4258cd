# The CUDA toolkit, for a host that has only a driver (version 580 or later). `./dev` installs these
# into .env/cuda.
name: baton-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version=13.0
  - cuda-nvcc
  - libcublas-dev
