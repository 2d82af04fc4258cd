baton_library(baton_metrics PCH messages DEPS baton_proto prometheus-cpp::core)
