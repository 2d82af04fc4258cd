baton_test(dispatch_test DEPS baton_dispatch)
