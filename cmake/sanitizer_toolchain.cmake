# Clang from .env/sanitizer, with the standard library and the libraries of .env/build.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
set(libraries ${root}/.env/build)

set(CMAKE_CXX_COMPILER ${root}/.env/sanitizer/bin/clang++)
set(CMAKE_CXX_COMPILER_TARGET x86_64-conda-linux-gnu)
set(CMAKE_CXX_COMPILER_EXTERNAL_TOOLCHAIN ${libraries})
set(CMAKE_SYSROOT ${libraries}/x86_64-conda-linux-gnu/sysroot)
set(CMAKE_LINKER_TYPE LLD)
set(CMAKE_EXE_LINKER_FLAGS_INIT "-L${libraries}/lib -Wl,-rpath,${libraries}/lib")

# The libraries were built by GCC and without sanitizers. Names must be mangled as they were there,
# and Abseil's tables must keep their layout. Warnings are left to the usual build.
set(CMAKE_CXX_FLAGS_INIT "--no-default-config -fclang-abi-compat=17 -DNDEBUG_SANITIZER -w")
# Some folders have their own optimisation level, which Clang holds against a precompiled header.
string(APPEND CMAKE_CXX_FLAGS_INIT " -Xclang -fno-validate-pch")
