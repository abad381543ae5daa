# Planning for a GPU needs no toolkit.
nibble_module(plan backend/cuda/plan backend)
target_link_libraries(cli PUBLIC plan)

# For tests/plan.
add_executable(plan_probe EXCLUDE_FROM_ALL tests/plan/plan_probe.c tests/plan/hazards.c)
target_include_directories(plan_probe PRIVATE tests)
target_link_libraries(plan_probe PRIVATE cli)
set_target_properties(plan_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
add_dependencies(unit_tests plan_probe)

# The CUDA back end. cudart is linked statically, so the binary starts on a machine without a driver.
set(NIBBLE_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set(CUDA_ARCHS "" CACHE STRING "GPU architectures, such as 80;90a;120. Empty: those of this machine")
if(NOT NIBBLE_CUDA)
  return()
endif()
if(NIBBLE_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.8 QUIET)
else()
  find_package(CUDAToolkit 12.8 REQUIRED)
endif()
if(NOT CUDAToolkit_FOUND)
  message(STATUS "No CUDA toolkit of 12.8 or newer: building for the CPU only")
  return()
endif()

set(archs ${CUDA_ARCHS})
if(NOT archs)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found ERROR_QUIET)
  string(REGEX MATCHALL "(8|9|1[0-9])\\.[0-9]" archs "${found}")
  string(REPLACE "." "" archs "${archs}")
endif()
if(NOT archs)
  set(archs 90)
  message(STATUS "No GPU found: building kernels for Hopper. Set CUDA_ARCHS for another")
endif()
# Hopper's own instructions exist only in its "a" target.
list(TRANSFORM archs REPLACE "^90$" "90a")
list(REMOVE_DUPLICATES archs)

# nvcc is called directly, because the CMake of long-term distributions does not know targets such as 90a.
set(nvcc_flags -std=c++20 -O2 -lineinfo -I${PROJECT_SOURCE_DIR}/src -Xcompiler=-fPIC,-fno-exceptions)
foreach(arch ${archs})
  list(APPEND nvcc_flags -gencode=arch=compute_${arch},code=sm_${arch})
endforeach()
if(NIBBLE_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings -Xcompiler=-Wall,-Werror)
endif()

# NCCL has a wheel for each major version, which scripts/package names.
file(WRITE ${PROJECT_BINARY_DIR}/cuda-major ${CUDAToolkit_VERSION_MAJOR})

# The little that the launchers need of the C++ runtime is linked statically, so no package has to carry it.
nibble_module(cuda "backend/cuda;backend/cuda/measure" plan CUDA::cudart_static -l:libstdc++.a -static-libgcc)
file(GLOB kernels CONFIGURE_DEPENDS src/backend/cuda/kernels/*/*.cu)
foreach(kernel ${kernels})
  string(REGEX REPLACE ".*/kernels/([^/]+)/" "\\1_" name ${kernel})
  set(object ${PROJECT_BINARY_DIR}/${name}.o)
  add_custom_command(
    OUTPUT ${object} DEPENDS ${kernel} DEPFILE ${object}.d COMMENT "Building kernels of ${name}"
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags} -MD -MF ${object}.d -c ${kernel} -o ${object} VERBATIM)
  target_sources(cuda PRIVATE ${object})
endforeach()
target_link_libraries(cli PUBLIC cuda)
target_compile_definitions(cli PRIVATE NIBBLE_CUDA)
if(TARGET test_cuda_steady)
  target_link_libraries(test_cuda_sampler PRIVATE cpu)
  foreach(call xmalloc xcalloc cudaMalloc cudaFree cudaMallocHost cudaLaunchKernelExC cudaGraphInstantiate cudaGraphLaunch)
    target_link_options(test_cuda_steady PRIVATE -Wl,--wrap=${call})
  endforeach()
  foreach(call dlopen dlsym cudaMalloc cudaFree cudaMemcpyAsync cudaStreamSynchronize)
    target_link_options(test_cuda_nccl PRIVATE -Wl,--wrap=${call})
  endforeach()
endif()
