# A project of its own, which needs only gRPC and Baton's .proto files.
cmake_minimum_required(VERSION 3.20)
project(baton_chat LANGUAGES CXX)

set(BATON_PROTO_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../../proto CACHE PATH
  "The folder that holds baton/v1/; share/baton/proto in a package")

find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

set(proto ${BATON_PROTO_DIR}/baton/v1/inference.proto)
set(stubs baton/v1/inference.pb.cc baton/v1/inference.grpc.pb.cc)
add_custom_command(
  OUTPUT ${stubs}
  COMMAND protobuf::protoc -I ${BATON_PROTO_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${proto}
  DEPENDS ${proto}
  VERBATIM)

add_executable(chat chat.cc ${stubs})
target_compile_features(chat PRIVATE cxx_std_17)
# Without it, Abseil's headers call a function that its release libraries lack.
target_compile_definitions(chat PRIVATE NDEBUG)
target_include_directories(chat PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(chat PRIVATE gRPC::grpc++ protobuf::libprotobuf)
