baton_test(model_test DEPS baton_kernels_cpu baton_model)
