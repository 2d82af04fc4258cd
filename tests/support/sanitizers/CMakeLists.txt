# Replacements that the prebuilt libraries need under a sanitizer. No other build compiles them.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES -fsanitize=)
  add_library(baton_cross_memory OBJECT cross_memory.cc)
  target_link_libraries(baton_transfer INTERFACE $<TARGET_OBJECTS:baton_cross_memory>)
endif()

if(CMAKE_CXX_FLAGS_RELEASE MATCHES -fsanitize=thread)
  add_library(baton_visible_abseil OBJECT abseil.cc)
  target_link_libraries(baton_visible_abseil PRIVATE baton_base)
  # Hidden, so that the prebuilt libraries keep Abseil's own.
  set_target_properties(baton_visible_abseil PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(baton_test_support INTERFACE $<TARGET_OBJECTS:baton_visible_abseil>)
endif()
