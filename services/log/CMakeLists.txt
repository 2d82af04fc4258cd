baton_library(baton_log PCH messages
  DEPS baton_proto absl::log_globals absl::log_initialize absl::log_sink_registry absl::random_random)
