# What `cmake --install` lays out, and scripts/package packs. The binary finds its module beside itself, so both
# lie in lib/nibble.
install(TARGETS nibble DESTINATION lib/nibble)
if(TARGET nibble-gloo)
  install(TARGETS nibble-gloo DESTINATION lib/nibble)
endif()
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/install)
file(CREATE_LINK ../lib/nibble/nibble ${PROJECT_BINARY_DIR}/install/nibble SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/install/nibble DESTINATION bin)
install(FILES packaging/nibble.service DESTINATION lib/systemd/system)
install(FILES packaging/config.yaml DESTINATION share/nibble)
install(FILES README.md LICENSE DESTINATION share/doc/nibble)
install(DIRECTORY docs DESTINATION share/doc/nibble)
