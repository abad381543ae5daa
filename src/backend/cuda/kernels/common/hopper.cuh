/* Hopper's own instructions: mbarriers, TMA loads, bulk copies and wgmma. For sm_90a only. */
#pragma once

#include <cuda.h>

#include "backend/cuda/kernels/common/primitives.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define HOPPER_CODE 1
#else
#define HOPPER_CODE 0
#endif

/* A TMA descriptor of a BF16 array of two or three dimensions, the innermost first. Each load brings 64
 * columns of `tile_rows` rows, swizzled for wgmma. Values outside the array read as zeros. */
static inline CUtensorMap encode_tensor_map(const void *array, int rank, const cuuint64_t *sizes,
                                            const cuuint64_t *stride_bytes, int tile_rows) {
    static void *const encode = [] {
        void *found = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
        return found;
    }();
    CUtensorMap map;
    cuuint32_t tile_sizes[3] = {64, (cuuint32_t)tile_rows, 1};
    cuuint32_t steps[3] = {1, 1, 1};
    CHECK(encode &&
          ((decltype(&cuTensorMapEncodeTiled))encode)(
              &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, rank, (void *)array, sizes, stride_bytes, tile_sizes,
              steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);
    return map;
}

/* For an array [rows][cols]. */
static inline CUtensorMap make_tensor_map(const Bf16 *array, size_t rows, size_t cols, size_t stride,
                                          int tile_rows) {
    cuuint64_t sizes[2] = {cols, rows};
    cuuint64_t stride_bytes = stride * sizeof(Bf16);
    return encode_tensor_map(array, 2, sizes, &stride_bytes, tile_rows);
}

#if HOPPER_CODE
/* True in one lane of the warp. Unlike a test of the lane's number, it spares each bulk copy a loop over
 * lanes. */
DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

/* To a ring's next stage. Its mbarriers end one phase in each lap, so `parity` is that of the lap. */
template <int STAGES> DEVICE void advance_in_ring(int &stage, int &parity) {
    if (++stage == STAGES) {
        stage = 0;
        parity ^= 1;
    }
}

DEVICE void mbarrier_init(uint32_t mbarrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(mbarrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive_if(bool wanted, uint32_t mbarrier) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(mbarrier),
        "r"((int)wanted)
        : "memory");
}

/* Arrives, and makes the phase wait for so many bytes of TMA loads and bulk copies as well. */
DEVICE void mbarrier_arrive_expect_tx(uint32_t mbarrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes)
                 : "memory");
}

/* Arrives once this thread's cp_async calls so far have landed. */
DEVICE void cp_async_mbarrier_arrive(uint32_t mbarrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(mbarrier) : "memory");
}

/* Returns once the phase of this parity has ended. On a new mbarrier, parity 1 passes at once.
 *
 * This one is for consumers, whose main loops lost 3% to a bound of their own. Their producer bounds it: it
 * ends with a guarded wait for what the consumers do after their last wait, and its trap ends them too. */
DEVICE void mbarrier_wait(uint32_t mbarrier, int parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(mbarrier),
                 "r"(parity)
                 : "memory");
}

/* The producer's. One try may sleep for any time, so it reads the clock, of which the high word is enough. A
 * loop in C++ would make the compiler treat the warp as divergent. */
DEVICE void mbarrier_wait_guarded(uint32_t mbarrier, int parity, const SpinGuard &guard) {
    asm volatile("{ .reg .pred done, in_time; .reg .u32 start, waited;"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@done bra ready;"
                 "mov.u32 start, %%globaltimer_hi;"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@done bra ready;"
                 "mov.u32 waited, %%globaltimer_hi;"
                 "sub.u32 waited, waited, start;"
                 "setp.lt.u32 in_time, waited, %2;"
                 "@in_time bra again;"
                 "st.volatile.global.u32 [%3], %4;"
                 "fence.sc.sys;"
                 "trap;"
                 "ready: }" ::"r"(mbarrier),
                 "r"(parity), "r"(guard.limit), "l"(guard.fault), "n"((int)SPIN_FAULT_MBARRIER)
                 : "memory");
}

/* Orders ordinary writes to shared memory before accesses by wgmma or TMA. */
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* This and tma_load count their bytes at `mbarrier` as they land. */
DEVICE void cp_async_bulk(uint32_t to, const void *from, int bytes, uint32_t mbarrier, uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
                 "[%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(mbarrier), "l"(policy)
                 : "memory");
}

DEVICE void tma_load(uint32_t to, const CUtensorMap *map, int row, int col, uint32_t mbarrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(map), "r"(col), "r"(row), "r"(mbarrier)
                 : "memory");
}

struct TensorIndex {
    int plane, row, col;
};

/* With MULTICAST, both blocks of a cluster of two get the tile, and the count at their own mbarrier. */
template <bool MULTICAST>
DEVICE void tma_load_3d(uint32_t to, const CUtensorMap *map, TensorIndex at, uint32_t mbarrier,
                        uint64_t policy) {
    if constexpr (MULTICAST)
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
            ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
            "l"(map), "r"(at.col), "r"(at.row), "r"(at.plane), "r"(mbarrier), "h"((uint16_t)3), "l"(policy)
            : "memory");
    else
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
            "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
            "l"(map), "r"(at.col), "r"(at.row), "r"(at.plane), "r"(mbarrier), "l"(policy)
            : "memory");
}

/* The next three are for clusters of two blocks, where an address in shared memory also names that address in
 * the peer block. */
DEVICE void tma_load_multicast(uint32_t to, const CUtensorMap *map, int row, int col, uint32_t mbarrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(map), "r"(col), "r"(row), "r"(mbarrier), "h"((uint16_t)3)
        : "memory");
}

DEVICE void mbarrier_arrive_at_peer_if(bool wanted, uint32_t mbarrier) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 there; setp.ne.u32 p, %1, 0; mapa.shared::cluster.u32 there, %0, %2;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(mbarrier),
        "r"((int)wanted), "r"(~blockIdx.x & 1)
        : "memory");
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/* The reverse of ldmatrix. */
DEVICE void stmatrix(uint32_t address, const uint32_t (&from)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}

/* A whole warpgroup raises or lowers its registers for each thread to COUNT. */
template <int COUNT> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

/* The low word of a wgmma matrix descriptor, for rows of 128 bytes in which chunk c of row r lies at
 * c ^ (r % 8). It counts in units of 16 bytes, so adding 2 moves it on by 16 columns. */
DEVICE uint32_t swizzled_descriptor(uint32_t address) { return (1 << 16) | ((address & 0x3FFFF) >> 4); }

/* The same rows read as columns, from pieces of 64 columns that lie `piece_bytes` apart. */
DEVICE uint32_t transposed_descriptor(uint32_t address, int piece_bytes) {
    return ((piece_bytes >> 4) << 16) | ((address & 0x3FFFF) >> 4);
}

/* A lane's address for the ldmatrix or stmatrix of an A operand: the 16 columns from 16 * step on, of the 16
 * such rows that start at `rows`. */
DEVICE uint32_t operand_address(uint32_t rows, int step) {
    int lane = threadIdx.x % 32;
    return rows + lane % 16 * 128 + ((2 * step + lane / 16) ^ (lane % 8)) * 16;
}

/* A warp's 16 rows as A operands, from pieces of 64 columns that lie `piece_bytes` apart. */
template <int STEPS> DEVICE void load_operands(uint32_t (&a)[STEPS][4], uint32_t rows, int piece_bytes) {
#pragma unroll
    for (int i = 0; i < STEPS; i++) ldmatrix(a[i], operand_address(rows + i / 4 * piece_bytes, i % 4));
}

/* The high word of every descriptor: the 128-byte swizzle, and 1024 bytes from 8 rows to the next 8. */
constexpr uint64_t DESCRIPTOR_HIGH = (uint64_t)((1 << 30) | (1024 >> 4)) << 32;

/* The two words for one A operand that is not swizzled. Its 8 x 8 matrices lie 128 bytes apart along a row,
 * and 256 along a column. */
DEVICE uint32_t compact_descriptor(uint32_t address) { return transposed_descriptor(address, 128); }
constexpr uint64_t COMPACT_DESCRIPTOR_HIGH = (uint64_t)(256 >> 4) << 32;

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving the use of accumulators across a wgmma_wait. */
template <int TILES> DEVICE void fence_registers(float (&acc)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) asm volatile("" : "+f"(acc[i / 4][i % 4])::"memory");
}

// clang-format off
#define ACC_1(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define ACC_2(i) ACC_1(i), ACC_1(i + 1)
#define ACC_4(i) ACC_2(i), ACC_2(i + 2)
#define ACC_6(i) ACC_4(i), ACC_2(i + 4)
#define ACC_8(i) ACC_4(i), ACC_4(i + 4)
#define ACC_10(i) ACC_8(i), ACC_2(i + 8)
#define ACC_16(i) ACC_8(i), ACC_8(i + 8)
#define ACC_24(i) ACC_16(i), ACC_8(i + 16)
#define ACC_32(i) ACC_16(i), ACC_16(i + 16)
#define NAMES_1 "%0, %1, %2, %3"
#define NAMES_2 NAMES_1 ", %4, %5, %6, %7"
#define NAMES_4 NAMES_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_6 NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_8 NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29" \
    ", %30, %31"
#define NAMES_10 NAMES_8 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_16 NAMES_8 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45" \
    ", %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59" \
    ", %60, %61, %62, %63"
#define NAMES_24 NAMES_16 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77" \
    ", %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91" \
    ", %92, %93, %94, %95"
#define NAMES_32 NAMES_24 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105" \
    ", %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119" \
    ", %120, %121, %122, %123, %124, %125, %126, %127"

/* d [64 x N] += a [64 x 16] b [N x 16]^T. Each warp holds 16 rows of a and d, laid out as for mma. Unless it
 * ADDS, d's old values do not count. */
#define DEFINE_WGMMA(TILES, N, OPERANDS) \
    template <bool TRANSPOSED = false, bool ADDS = true> \
    DEVICE void wgmma(float (&d)[TILES][4], const uint32_t (&a)[4], uint32_t b) { \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##TILES "}, " OPERANDS \
                     ";" : ACC_##TILES(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
                     "l"(DESCRIPTOR_HIGH | b), "n"((int)ADDS), "n"((int)TRANSPOSED)); \
    }
DEFINE_WGMMA(2, 16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14")
DEFINE_WGMMA(4, 32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22")
DEFINE_WGMMA(6, 48, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30")
DEFINE_WGMMA(8, 64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38")
DEFINE_WGMMA(16, 128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70")
DEFINE_WGMMA(24, 192, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102")
DEFINE_WGMMA(32, 256, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134")

/* The same with `a` in shared memory too. */
#define DEFINE_SHARED_WGMMA(TILES, N, OPERANDS) \
    template <bool TRANSPOSED = false, bool ADDS = true, uint64_t A_HIGH = DESCRIPTOR_HIGH> \
    DEVICE void wgmma(float (&d)[TILES][4], uint32_t a, uint32_t b) { \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES_##TILES "}, " OPERANDS \
                     ";" : ACC_##TILES(0) : "l"(A_HIGH | a), "l"(DESCRIPTOR_HIGH | b), \
                     "n"((int)ADDS), "n"((int)TRANSPOSED)); \
    }
DEFINE_SHARED_WGMMA(8, 64, "%32, %33, %34, 1, 1, 0, %35")
DEFINE_SHARED_WGMMA(10, 80, "%40, %41, %42, 1, 1, 0, %43")
DEFINE_SHARED_WGMMA(32, 256, "%128, %129, %130, 1, 1, 0, %131")
// clang-format on
#endif
