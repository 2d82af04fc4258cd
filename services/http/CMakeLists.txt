baton_library(baton_http PCH messages
  DEPS baton_log baton_router baton_security PkgConfig::utf8proc)
