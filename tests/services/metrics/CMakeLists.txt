baton_test(metrics_test DEPS baton_metrics)
