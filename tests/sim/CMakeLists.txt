baton_test(sim_test DEPS baton_sim)
