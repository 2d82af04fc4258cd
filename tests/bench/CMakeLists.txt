baton_test_tool(placement_bench placement_bench.cc DEPS baton_bench baton_dispatch baton_scheduler)
baton_test_tool(scaling_bench scaling_bench.cc DEPS baton_checkpoint baton_kernels_cpu baton_text)

# Every other *_bench.cc times a back end.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_bench.cc)
list(REMOVE_ITEM sources placement_bench.cc scaling_bench.cc)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  baton_test_tool(${name} ${source} DEPS baton_op_bench baton_model)
endforeach()
