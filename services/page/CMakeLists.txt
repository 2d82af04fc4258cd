# The page's files become string literals at configure time, since linting precedes the build.
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.css *.html *.js *.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
set(entries "")
foreach(name ${files})
  file(READ ${name} content)
  string(APPEND entries "{\"${name}\", R\"page_file(${content})page_file\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/page_files.inc CONTENT "@entries@" @ONLY)

baton_library(baton_page PCH messages DEPS baton_http)
