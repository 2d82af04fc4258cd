baton_library(baton_http PCH messages DEPS baton_router PkgConfig::utf8proc)
