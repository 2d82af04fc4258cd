# The CUDA toolkit, for a host that has only a driver. `./dev` installs these into .env/cuda. The
# solver takes CUDA 13 unless the driver is too old for it.
name: baton-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version>=12.9,<13.1
  - cuda-nvcc
  - libcublas-dev
  - nccl
