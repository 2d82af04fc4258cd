add_subdirectory(text)
add_subdirectory(grammar)
add_subdirectory(dispatch)

baton_library(baton_router PCH messages
  DEPS baton_dispatch baton_grammar baton_text baton_proto absl::random_random)
