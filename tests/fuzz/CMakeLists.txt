baton_library(baton_fuzz
  DEPS baton_http baton_model baton_test_support baton_transfer protobuf::libprotobuf)
target_compile_options(baton_fuzz PRIVATE ${test_options})
target_precompile_headers(baton_fuzz REUSE_FROM pch_test)

baton_test_tool(fuzz_seeded tools/seeded.cc DEPS baton_fuzz)

# Every build compiles this, but only one with libFuzzer can link it.
add_library(baton_libfuzzer OBJECT tools/libfuzzer.cc)
target_link_libraries(baton_libfuzzer PUBLIC baton_fuzz)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES fuzzer-no-link)
  baton_test_tool(fuzz $<TARGET_OBJECTS:baton_libfuzzer> DEPS baton_fuzz)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
