baton_library(baton_jinja PCH messages DEPS baton_proto PkgConfig::utf8proc)
