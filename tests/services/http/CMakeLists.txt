baton_test(http_test DEPS baton_http)
