baton_test(scheduler_test DEPS baton_scheduler)
