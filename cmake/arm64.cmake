# The toolchain of scripts/arm64: Debian's cross compiler, and the ARM64 libraries unpacked in .deps/arm64.
get_filename_component(libraries ${CMAKE_CURRENT_LIST_DIR}/../.deps/arm64/root ABSOLUTE)
set(library_path ${libraries}/usr/lib/aarch64-linux-gnu)

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_C_FLAGS_INIT "-isystem ${libraries}/usr/include -isystem ${libraries}/usr/include/aarch64-linux-gnu")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-Wl,-rpath,${library_path}")
set(CMAKE_LIBRARY_PATH ${library_path})
set(ENV{PKG_CONFIG_LIBDIR} ${library_path}/pkgconfig)
set(ENV{PKG_CONFIG_SYSROOT_DIR} ${libraries})
