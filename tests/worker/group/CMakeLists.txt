baton_test(group_test DEPS baton_group)
