baton_sources(sources)
add_executable(baton ${sources})
target_link_libraries(baton PRIVATE
  baton_bench baton_grpc baton_http baton_hub baton_metrics baton_page baton_perplexity
  baton_quantize absl::failure_signal_handler CLI11::CLI11 CURL::libcurl OpenSSL::Crypto)
target_precompile_headers(baton REUSE_FROM pch_grpc)

# Flags are parsed once, and optimising CLI11 takes longer than compiling all the rest.
set_source_files_properties(command_line.cc PROPERTIES
  COMPILE_DEFINITIONS BATON_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0
  SKIP_PRECOMPILE_HEADERS ON)
