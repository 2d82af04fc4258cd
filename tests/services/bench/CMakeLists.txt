baton_test(bench_test DEPS baton_bench)
