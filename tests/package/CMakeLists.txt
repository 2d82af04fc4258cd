# Never built: it gives clang-tidy the example's flags. A test builds the example's own project.
add_library(example_chat OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/chat.cc)
target_link_libraries(example_chat PRIVATE baton_proto_grpc)
