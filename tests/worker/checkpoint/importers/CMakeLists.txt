baton_test(importers_test DEPS baton_checkpoint)
target_compile_definitions(importers_test PRIVATE
  BATON_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
