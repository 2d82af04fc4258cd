set(BATON_XGRAMMAR_DIR ${PROJECT_SOURCE_DIR}/.env/xgrammar CACHE PATH "XGrammar's unpacked source")
set(xgrammar ${BATON_XGRAMMAR_DIR})
file(GLOB_RECURSE xgrammar_sources CONFIGURE_DEPENDS ${xgrammar}/cpp/*.cc)
list(FILTER xgrammar_sources EXCLUDE REGEX /cpp/tvm_ffi/)  # Its Python bindings.
if(NOT xgrammar_sources)
  message(FATAL_ERROR "${xgrammar} does not hold XGrammar's source; `./dev build` fetches it")
endif()

add_library(xgrammar STATIC ${xgrammar_sources})
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar}/include ${xgrammar}/3rdparty/dlpack/include
  PRIVATE ${xgrammar}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w -O2)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
# Makes its calls of operator new go through xgrammar_hooks.cc.
add_custom_command(TARGET xgrammar POST_BUILD
  COMMAND ${CMAKE_OBJCOPY} --redefine-sym _Znwm=BatonAllocateForXgrammar $<TARGET_FILE:xgrammar>)

baton_library(baton_sampling PCH messages DEPS baton_proto xgrammar)
