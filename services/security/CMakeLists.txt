baton_library(baton_security PCH base DEPS OpenSSL::SSL)
