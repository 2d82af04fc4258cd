baton_test(model_test DEPS baton_kernels_cpu baton_model)
target_compile_definitions(model_test PRIVATE BATON_BENCH="${PROJECT_SOURCE_DIR}/tests/bench")
