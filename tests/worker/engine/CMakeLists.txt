baton_test(engine_test DEPS baton_engine)
