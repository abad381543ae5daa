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

# The licences of what is linked in statically. picojson's is the comment that opens its header.
set(licences share/doc/nibble/licences)
install(FILES ${xgrammar_root}/LICENSE ${xgrammar_root}/NOTICE DESTINATION ${licences}/xgrammar)
install(FILES ${xgrammar_root}/3rdparty/dlpack/LICENSE DESTINATION ${licences}/dlpack)
file(READ ${xgrammar_root}/3rdparty/picojson/picojson.h header)
string(FIND "${header}" "#pragma once" end)
string(SUBSTRING "${header}" 0 ${end} licence)
file(WRITE ${PROJECT_BINARY_DIR}/install/LICENSE "${licence}")
install(FILES ${PROJECT_BINARY_DIR}/install/LICENSE DESTINATION ${licences}/picojson)
