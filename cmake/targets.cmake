# One target per folder. A target holds every .cc file of its folder, so a new file needs no entry.

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-fno-semantic-interposition;-pthread>")
add_link_options(LINKER:--as-needed)

# What every folder may use.
add_library(baton_base INTERFACE)
target_include_directories(baton_base INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(baton_base INTERFACE
  absl::check absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::log absl::status
  absl::status_macros absl::statusor absl::str_format absl::strings absl::synchronization absl::time
  Threads::Threads)

# baton_precompile(NAME HEADERS <header>... [DEPS <target>...] [OPTIONS <flag>...])
# A precompiled header that several targets share through `PCH NAME`.
function(baton_precompile name)
  cmake_parse_arguments(arg "" "" "HEADERS;DEPS;OPTIONS" ${ARGN})
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/pch/${name}.cc CONTENT "")
  add_library(pch_${name} OBJECT ${PROJECT_BINARY_DIR}/pch/${name}.cc)
  target_link_libraries(pch_${name} PRIVATE baton_base ${arg_DEPS})
  target_compile_options(pch_${name} PRIVATE ${arg_OPTIONS})
  target_precompile_headers(pch_${name} PRIVATE ${arg_HEADERS})
endfunction()

set(BATON_BASE_HEADERS
  <algorithm> <chrono> <filesystem> <functional> <map> <memory> <mutex> <optional> <span> <string>
  <thread> <variant> <vector> <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h>
  <absl/log/check.h> <absl/log/log.h> <absl/status/status_macros.h> <absl/status/statusor.h>
  <absl/strings/str_cat.h> <absl/strings/str_format.h> <absl/strings/str_join.h>)
set(BATON_MESSAGE_HEADERS
  ${BATON_BASE_HEADERS} <nlohmann/json.hpp> <google/protobuf/generated_enum_reflection.h>
  <google/protobuf/map_field.h> <google/protobuf/message.h> <google/protobuf/repeated_field.h>)
baton_precompile(base HEADERS ${BATON_BASE_HEADERS})
baton_precompile(messages HEADERS ${BATON_MESSAGE_HEADERS} DEPS protobuf::libprotobuf)
baton_precompile(grpc HEADERS ${BATON_MESSAGE_HEADERS} <grpcpp/grpcpp.h> DEPS gRPC::grpc++)

# The .cc files of the current folder and of the subfolders named.
function(baton_sources out)
  list(TRANSFORM ARGN APPEND /*.cc)
  file(GLOB sources CONFIGURE_DEPENDS *.cc ${ARGN})
  set(${out} ${sources} PARENT_SCOPE)
endfunction()

# baton_library(NAME [PCH base|messages|grpc] [SUBDIRS <folder>...] [DEPS <target>...])
function(baton_library name)
  cmake_parse_arguments(arg "" "PCH" "SUBDIRS;DEPS" ${ARGN})
  baton_sources(sources ${arg_SUBDIRS})
  if(NOT sources)
    add_library(${name} INTERFACE)
    target_link_libraries(${name} INTERFACE baton_base ${arg_DEPS})
    return()
  endif()
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC baton_base ${arg_DEPS})
  if(arg_PCH)
    target_precompile_headers(${name} REUSE_FROM pch_${arg_PCH})
  endif()
endfunction()
