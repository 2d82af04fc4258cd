# Hidden, so that the prebuilt libraries keep Abseil's own.
add_library(baton_tsan_mutex OBJECT mutex.cc)
target_link_libraries(baton_tsan_mutex PRIVATE baton_base)
set_target_properties(baton_tsan_mutex PROPERTIES CXX_VISIBILITY_PRESET hidden)
