# The C++ toolchain and libraries. `./dev` installs these into .env/build.
name: baton
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.34
  - cmake=4.4
  - ninja
  - ccache
  - pkg-config
  - patchelf
  - pip  # Only to fetch XGrammar's source.
  - libgrpc=1.83
  - libprotobuf=7.35
  - libabseil=20260526
  - prometheus-cpp=1.3
  - gtest=1.18
  - libhwy=1.4
  - pcre2>=10.45,<11
  - libutf8proc=2
  - nlohmann_json=3
  - libboost-headers=1.91
  - libcurl=8
  - openssl=3
  - cli11=2
  - ucx=1.22
