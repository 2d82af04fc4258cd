baton_library(baton_model PCH messages SUBDIRS families DEPS baton_checkpoint baton_kernels)
