baton_library(baton_grammar PCH messages DEPS baton_proto baton_text)
