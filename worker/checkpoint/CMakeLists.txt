baton_library(baton_checkpoint PCH messages SUBDIRS gguf importers
  DEPS baton_formats baton_kernels baton_proto PkgConfig::pcre2)
