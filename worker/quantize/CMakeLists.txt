baton_library(baton_quantize PCH messages DEPS baton_engine)
