# What `cmake --install` writes, in the components `runtime` and `cuda`. Both can be moved anywhere.
#
#   bin/baton
#   lib/libbaton_cuda.so
#   lib/baton/      the libraries, in a prefix of their own where they shadow none of the system's
#   share/baton/    the .proto files and the licences

# Not install(TARGETS), which would add the current folder to the search path of the build's copy.
function(baton_install target folder component)
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${folder} COMPONENT ${component})
  # Libraries that the system's package manager installed stay where they are.
  if(EXISTS ${ucx_PREFIX}/conda-meta)
    install(CODE "
      execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
        \"${CMAKE_CURRENT_SOURCE_DIR}/bundle.sh\" ${component} \"${ucx_PREFIX}\"
        \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\" \"$<TARGET_FILE:${target}>\"
        \"\${CMAKE_INSTALL_DO_STRIP}\")"
      COMPONENT ${component})
  endif()
endfunction()

baton_install(baton bin runtime)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/proto/baton DESTINATION share/baton/proto
  COMPONENT runtime FILES_MATCHING PATTERN *.proto)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION share/baton/licenses/baton
  COMPONENT runtime)
# picojson, which XGrammar includes, has its licence at the top of its one file.
install(FILES ${BATON_XGRAMMAR_DIR}/LICENSE ${BATON_XGRAMMAR_DIR}/NOTICE
  ${BATON_XGRAMMAR_DIR}/3rdparty/picojson/picojson.h
  DESTINATION share/baton/licenses/xgrammar COMPONENT runtime)

if(BATON_CUDA)
  baton_install(baton_cuda lib cuda)
endif()
