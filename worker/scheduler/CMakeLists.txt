baton_library(baton_scheduler PCH base DEPS baton_proto)
