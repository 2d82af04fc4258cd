baton_library(baton_engine PCH messages
  DEPS baton_group baton_kernels_cpu baton_model baton_sampling baton_scheduler baton_transfer)

set_source_files_properties(group_options.cc PROPERTIES
  COMPILE_DEFINITIONS BATON_VERSION="${PROJECT_VERSION}")
