baton_library(baton_perplexity PCH messages DEPS baton_engine)
