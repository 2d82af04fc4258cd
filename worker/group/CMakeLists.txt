# The ranks' messages are private to this folder and the engine, so they are not among proto/'s.
set(generated ${PROJECT_BINARY_DIR}/generated)
set(base ${generated}/worker/group/messages)
add_custom_command(
  OUTPUT ${base}.pb.cc ${base}.pb.h
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out=${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/messages.proto
  DEPENDS messages.proto
  VERBATIM)
add_custom_target(baton_group_messages DEPENDS ${base}.pb.h)
set_source_files_properties(${base}.pb.cc PROPERTIES COMPILE_OPTIONS -w)

baton_library(baton_group PCH messages DEPS protobuf::libprotobuf OpenSSL::Crypto)
add_dependencies(baton_group baton_group_messages)
target_sources(baton_group PRIVATE ${base}.pb.cc)
target_include_directories(baton_group SYSTEM PUBLIC ${generated})
