baton_library(baton_transfer PCH messages DEPS baton_kernels baton_scheduler PkgConfig::ucx)
