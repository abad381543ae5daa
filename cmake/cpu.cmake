# The loops outside the kernels rely on the vectorizer. Without contraction, the plain path rounds alike on
# every processor.
target_compile_options(cpu PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3> -ffp-contract=off -fno-math-errno)

# Only the folder of an instruction set is compiled for it, so the binary runs on any processor.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  file(GLOB avx2_sources CONFIGURE_DEPENDS src/backend/cpu/avx2/*.c)
  target_sources(cpu PRIVATE ${avx2_sources})
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()
