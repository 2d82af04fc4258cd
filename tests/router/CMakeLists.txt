baton_test(router_test DEPS baton_router)
