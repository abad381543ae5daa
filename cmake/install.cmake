# What `cmake --install` lays out, and scripts/package packs. The binary looks in lib/nibble for its module, and
# for any libraries that a package carries. Unlike a RUNPATH, an RPATH also holds for what those libraries need.
# The build has the same one, since CMake would pad another with empty entries, which mean the current folder.
set_target_properties(nibble PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN:$ORIGIN/../lib/nibble")
target_link_options(nibble PRIVATE LINKER:--disable-new-dtags)
install(TARGETS nibble DESTINATION bin)
if(TARGET nibble-gloo)
  install(TARGETS nibble-gloo DESTINATION lib/nibble)
endif()
install(FILES packaging/nibble.service DESTINATION lib/systemd/system)
install(FILES packaging/config.yaml DESTINATION share/nibble)
install(FILES README.md LICENSE DESTINATION share/doc/nibble)
install(DIRECTORY docs DESTINATION share/doc/nibble)
