baton_test(text_test DEPS baton_text)
baton_test_tool(tokenizer_tool tools/tokenizer_tool.cc DEPS baton_text)
