add_subdirectory(jinja)

baton_library(baton_text PCH messages
  DEPS baton_jinja baton_proto PkgConfig::pcre2 PkgConfig::utf8proc)
