baton_test_tool(gguf_tool tools/gguf_tool.cc DEPS baton_checkpoint)
