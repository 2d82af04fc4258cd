baton_library(baton_security PCH messages DEPS baton_proto OpenSSL::SSL)
