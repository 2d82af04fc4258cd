baton_test_tool(kernel_bench kernel_bench.cc DEPS baton_model)
