baton_library(baton_dispatch PCH messages DEPS baton_proto)
