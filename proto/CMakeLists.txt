set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
file(GLOB protos CONFIGURE_DEPENDS baton/v1/*.proto)

# Generated code is included as "baton/v1/NAME.pb.h". The gRPC stubs are a target of their own,
# because only services/ may see gRPC.
foreach(proto ${protos})
  cmake_path(GET proto STEM stem)
  set(base ${generated}/baton/v1/${stem})
  add_custom_command(
    OUTPUT ${base}.pb.cc ${base}.pb.h ${base}.grpc.pb.cc ${base}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated}
            --grpc_out=${generated} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${proto}
    DEPENDS ${protos}
    VERBATIM)
  list(APPEND message_sources ${base}.pb.cc)
  list(APPEND stub_sources ${base}.grpc.pb.cc)
endforeach()
set_source_files_properties(${message_sources} ${stub_sources} PROPERTIES COMPILE_OPTIONS -w)

baton_library(baton_proto PCH messages
  DEPS protobuf::libprotobuf nlohmann_json::nlohmann_json OpenSSL::Crypto)
target_sources(baton_proto PRIVATE ${message_sources})
target_include_directories(baton_proto SYSTEM PUBLIC ${generated})

add_library(baton_proto_grpc STATIC ${stub_sources})
target_link_libraries(baton_proto_grpc PUBLIC baton_proto gRPC::grpc++)
target_precompile_headers(baton_proto_grpc REUSE_FROM pch_grpc)

# Only its descriptor is used; gRPC itself implements the service.
set(health grpc/health/v1/health)
add_custom_command(
  OUTPUT ${generated}/${health}.pb.cc ${generated}/${health}.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated} ${health}.proto
  DEPENDS ${health}.proto
  VERBATIM)
set_source_files_properties(${generated}/${health}.pb.cc PROPERTIES COMPILE_OPTIONS -w)
target_sources(baton_proto_grpc PRIVATE ${generated}/${health}.pb.cc)
