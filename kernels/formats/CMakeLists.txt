baton_library(baton_formats PCH base)
# Unpacking is on the start-up path for gigabytes, and -O2 leaves its loops scalar.
target_compile_options(baton_formats PRIVATE -O3)
