baton_test(jinja_test DEPS baton_text)
baton_test_tool(template_tool tools/template_tool.cc DEPS baton_text)
