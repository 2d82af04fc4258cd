baton_library(baton_hub PCH messages DEPS baton_proto CURL::libcurl OpenSSL::Crypto)
