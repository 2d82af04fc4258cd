find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Tests spend far longer compiling than running.
set(test_options -O0)
baton_precompile(test OPTIONS ${test_options} DEPS GTest::gmock protobuf::libprotobuf
  HEADERS ${BATON_MESSAGE_HEADERS} <absl/status/status_matchers.h> <gmock/gmock.h> <gtest/gtest.h>)

# baton_test(NAME DEPS <target>...): the .cc files of the current folder as one GoogleTest program.
function(baton_test name)
  cmake_parse_arguments(arg "" "" "DEPS" ${ARGN})
  baton_sources(sources)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE
    baton_test_support ${arg_DEPS} GTest::gmock GTest::gmock_main
    protobuf::libprotobuf)  # The precompiled header needs its definitions.
  target_compile_options(${name} PRIVATE ${test_options})
  target_precompile_headers(${name} REUSE_FROM pch_test)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

# baton_test_tool(NAME SOURCE DEPS <target>...): a program that the Python tests or benchmarks run.
function(baton_test_tool name source)
  cmake_parse_arguments(arg "" "" "DEPS" ${ARGN})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE baton_base ${arg_DEPS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endfunction()

file(GLOB_RECURSE lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CMakeLists.txt)
list(REMOVE_ITEM lists CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
