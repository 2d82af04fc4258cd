baton_library(baton_fake_model PCH base DEPS baton_scheduler)
