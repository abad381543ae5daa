/* The host's side of a launch. */
#pragma once

#include <type_traits>
#include <utility>

#include "backend/cuda/kernels/launch.h"

struct KernelLimits {
    int static_bytes, max_dynamic_bytes;
};

/* Lets a kernel have all the shared memory that a block may. */
static inline KernelLimits configure_kernel(const void *kernel) {
    int device = 0;
    int block_bytes = 0;
    cudaFuncAttributes attributes = {};
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&block_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    cudaFuncGetAttributes(&attributes, kernel);
    int static_bytes = (int)attributes.sharedSizeBytes;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, block_bytes - static_bytes);
    /* Kernels that split L1 and shared memory differently cannot share an SM, and so cannot overlap. */
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    return {.static_bytes = static_bytes, .max_dynamic_bytes = block_bytes - static_bytes};
}

/* The block takes the same share of this SM as it would of the smaller one. */
static inline int scaled_shared_bytes(const Launch *launch, KernelLimits limits) {
    int fixed = limits.static_bytes + RESERVED_SHARED_BYTES;
    int scaled = (int)((float)(launch->shared_bytes + fixed) * launch->shared_scale) - fixed;
    return MIN(scaled / 128 * 128, limits.max_dynamic_bytes);
}

/* A process has one GPU, so each kernel is configured once. */
template <auto KERNEL, typename... Arguments>
static void launch_kernel(const Launch *launch, const Arguments &...arguments) {
    static const KernelLimits limits = configure_kernel((const void *)KERNEL);
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {
        .gridDim = dim3(launch->grid.x, launch->grid.y, launch->grid.z),
        .blockDim = dim3(launch->threads),
        .dynamicSmemBytes =
            (size_t)(launch->shared_scale > 1 ? scaled_shared_bytes(launch, limits) : launch->shared_bytes),
        .stream = launch->stream,
        .attrs = attributes,
    };
    if (launch->pdl) {
        cudaLaunchAttribute &attribute = attributes[config.numAttrs++];
        attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attribute.val.programmaticStreamSerializationAllowed = 1;
    }
    if (launch->cluster > 1) {
        cudaLaunchAttribute &attribute = attributes[config.numAttrs++];
        attribute.id = cudaLaunchAttributeClusterDimension;
        attribute.val.clusterDim = {(unsigned)launch->cluster, 1, 1};
    }
    cudaLaunchKernelEx(&config, KERNEL, arguments...);
}

/* Calls f with a value whose ::value is `index`, below COUNT, as a constant. */
template <int COUNT, typename F> static void with_index(int index, F f) {
    CHECK(index >= 0 && index < COUNT);
    if constexpr (COUNT > 1) {
        if (index < COUNT - 1) return with_index<COUNT - 1>(index, f);
    }
    f(std::integral_constant<int, COUNT - 1>());
}
