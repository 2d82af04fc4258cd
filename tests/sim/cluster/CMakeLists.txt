# A library, since test programs are not optimised.
baton_library(baton_sim PCH messages DEPS baton_dispatch baton_engine baton_fake_model)
