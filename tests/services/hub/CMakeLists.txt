baton_test_tool(hub_tool tools/hub_tool.cc DEPS baton_hub)
