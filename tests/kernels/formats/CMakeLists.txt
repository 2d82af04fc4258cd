baton_test(formats_test DEPS baton_formats)
