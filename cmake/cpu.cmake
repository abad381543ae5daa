# The loops outside the kernels rely on the vectorizer. Without contraction, the plain path rounds alike on
# every processor.
target_compile_options(cpu PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3> -ffp-contract=off -fno-math-errno)

set(NIBBLE_SIMD_FLAGS "" CACHE STRING "More options for the inner loops, which sanitizers make very slow")

# Only the file of an instruction set is compiled for it, so the binary runs on any processor.
function(nibble_isa name)
  target_sources(cpu PRIVATE src/backend/cpu/simd/${name}.c)
  set_source_files_properties(src/backend/cpu/simd/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN};${NIBBLE_SIMD_FLAGS}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  nibble_isa(avx2 -mavx2 -mfma -mf16c)
  nibble_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
  if(TARGET test_cpu_kernels)
    target_sources(test_cpu_kernels PRIVATE tests/unit/cpu/emulated/avx512.c)
    target_compile_options(test_cpu_kernels PRIVATE -Wno-psabi)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  nibble_isa(neon -march=armv8.2-a+dotprod)
  nibble_isa(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
