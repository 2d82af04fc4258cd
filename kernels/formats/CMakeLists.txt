baton_library(baton_formats PCH base)
# Unpacking is on the start-up path for gigabytes, and these let its loops be vectorized.
target_compile_options(baton_formats PRIVATE -O3 -fno-trapping-math)
