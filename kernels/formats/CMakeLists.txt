baton_library(baton_formats PCH base)
