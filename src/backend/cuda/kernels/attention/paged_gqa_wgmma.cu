/* PagedAttention on Hopper, for many queries with heads of 128. A stage is two pages. With an 8-bit cache,
 * the whole producer warpgroup copies the codes into buffers of its own, and widens them from there. */
#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/attention/paged_tma.cuh"
#include "backend/cuda/kernels/attention/wgmma_pipeline.cuh"

constexpr PagedTile TILE = PAGED_TILES[PAGED_HEAD_128_WGMMA];
using S = PipelineShape<TILE.key_dim, TILE.positions>;
static_assert(S::SHARED_BYTES <= paged_shared_bytes(TILE) && S::QUERIES == TILE.queries &&
              S::QUERIES_IN_REGISTERS);

#if HOPPER_CODE
constexpr int STAGE_PAGES = S::POSITIONS / KV_PAGE_TOKENS;

DEVICE void produce(const PagedAttention &p, const CUtensorMap *map, const BlockWork &work,
                    const BlockStages<S::POSITIONS> &stages, uint32_t base) {
    /* The table is read a call ahead. The keys of stage s + 1 come between the values of s - 1 and of s. */
    int pages[STAGE_PAGES];
    auto read_pages = [&](int stage) {
#pragma unroll
        for (int i = 0; i < STAGE_PAGES; i++)
            pages[i] =
                read_page(stages.pages, stages.visible, stages.first_position(stage) + i * KV_PAGE_TOKENS);
    };
    read_pages(0);
    produce_stages<S>(base, stages.count, p.guard, [&](Operand operand, int stage, const Buffer<S> &buffer) {
        int first = stages.first_position(stage);
        if (first + S::POSITIONS > work.tile.position) pdl_wait();
#pragma unroll
        for (int i = 0; i < STAGE_PAGES * S::PIECES; i++) {
            int page = i / S::PIECES;
            int piece = i % S::PIECES;
            TensorIndex at = {.plane = pages[page] * planes_per_page<2 * S::DIM>(p.cache) + work.kv_head,
                              .row = -zero_rows(stages.visible, first + page * KV_PAGE_TOKENS),
                              .col = operand * S::DIM + 64 * piece};
            tma_load_3d<false>(buffer.address + piece * S::PIECE_BYTES + page * KV_PAGE_TOKENS * 128, map, at,
                               buffer.full, cache_policy(p.read_once));
        }
        int next = operand == VALUES ? stage + 2 : stage ? stage - 1 : 1;
        read_pages(min(next, stages.count - 1));
    });
}

template <typename T> DEVICE T &shared_at(uint32_t address) {
    return *(T *)__cvta_shared_to_generic(address);
}

/* In a piece, where the first 8 of the thread's 16 values lie. The others lie at this ^ 16. */
DEVICE uint32_t own_values_offset(int row) { return row * 128 + ((threadIdx.x % 4 * 2) ^ (row % 8)) * 16; }

/* To `own` + `more`, where the latter is a constant number of rows or pieces. */
template <CacheType TYPE>
DEVICE void widen_own_codes(const Widener<TYPE> &widener, uint4 codes, uint32_t own, int more) {
    shared_at<uint4>(own + more) = widen(widener, {codes.x, codes.y});
    shared_at<uint4>((own ^ 16) + more) = widen(widener, {codes.z, codes.w});
}

/* Once per warp, after its threads have widened their codes for a wgmma. */
DEVICE void announce_values(uint32_t mbarrier) {
    fence_proxy_async();
    __syncwarp(); /* every lane's values are written */
    mbarrier_arrive_if(threadIdx.x % 32 == 0, mbarrier);
}

/* Fills are numbered in the order of produce_stages: the keys of stage 0 are -1, then those of stage 1 are 0,
 * and the values of stage 0 are 1. The last stage has no keys after it. */
struct Fill {
    Operand operand;
    int stage;

    __device__ __forceinline__ explicit Fill(int number)
        : operand(number > 0 && number % 2 ? VALUES : KEYS),
          stage(number < 0 ? 0 : number / 2 + (operand == KEYS)) {}
};

/* A producer warp takes 32 rows of each fill, eight at a time. Four threads take a row of a piece, and widen
 * only what they have copied themselves, so no barrier lies between the two. Each lane also brings one row's
 * scales. Rows hold the same records as with TMA. */
struct CodeProducer {
    static constexpr int PASSES = 4;
    static constexpr int CODES_AT = S::MBARRIERS_AT + 1024;
    static constexpr int CODE_BYTES = S::POSITIONS * S::DIM;
    static constexpr int SCALES_AT = CODES_AT + CODE_BUFFERS * CODE_BYTES;
    static_assert(SCALES_AT + CODE_BUFFERS * S::POSITIONS * INT8_CACHE_SCALE_BYTES ==
                  paged_shared_bytes(PAGED_TILES[PAGED_HEAD_128_WGMMA_CODES]));

    const BlockStages<S::POSITIONS> &stages;
    uint32_t base;
    int first_new; /* the first position that the kernels before may still be storing */
    int page;      /* of the next fill, read one ahead */

    DEVICE int first_row() { return threadIdx.x % 128 / 32 * 32; }

    __device__ __forceinline__ int page_start(int number) const {
        return stages.first_position(Fill(number).stage) + first_row() / KV_PAGE_TOKENS * KV_PAGE_TOKENS;
    }

    /* The thread's 16 codes of a pass and a piece lie 2048 * (2 * pass + piece) bytes after these. */
    __device__ __forceinline__ uint32_t own_codes(int number) const {
        return base + CODES_AT + (number + 1) % CODE_BUFFERS * CODE_BYTES + threadIdx.x % 128 * 16;
    }

    __device__ __forceinline__ uint32_t own_scales(int number) const {
        return base + SCALES_AT +
               ((number + 1) % CODE_BUFFERS * S::POSITIONS + threadIdx.x % 128) * INT8_CACHE_SCALE_BYTES;
    }

    __device__ __forceinline__ void copy(const PagedAttention &p, int number) {
        Fill fill(number);
        if (fill.stage < stages.count) {
            if (stages.first_position(fill.stage) + S::POSITIONS > first_new) pdl_wait();
            int lane = threadIdx.x % 32;
            int first = first_row() % KV_PAGE_TOKENS - zero_rows(stages.visible, page_start(number));
            const uint8_t *from = record_at(p.cache, page, blockIdx.x, 0) + (first + lane / 4) * 2 * S::DIM +
                                  fill.operand * S::DIM + lane % 4 * 16;
            uint32_t to = per_thread_address(keep_in_register(own_codes(number)));
            uint64_t policy = cache_policy(p.read_once);
#pragma unroll
            for (int i = 0; i < 2 * PASSES; i++)
                cp_async(to + 2048 * i, from + i / 2 * 8 * 2 * S::DIM + i % 2 * 64,
                         first + i / 2 * 8 + lane / 4 >= 0, policy);
            if (p.cache.scales_at)
                copy_scales(own_scales(number), scales_at(p.cache, page, blockIdx.x, max(first + lane, 0)),
                            first + lane >= 0);
        }
        cp_async_commit();
        page = read_page(stages.pages, stages.visible, page_start(number + 1));
    }

    template <CacheType TYPE> __device__ __forceinline__ void widen_into(uint32_t buffer, int number) const {
        int row = threadIdx.x % 32 / 4;
        uint32_t from = own_codes(number);
        uint32_t to = buffer + own_values_offset(first_row() + row);
        uint32_t scales = shared_at<uint32_t>(own_scales(number));
        scales = scale_pair(scales, scales, Fill(number).operand == VALUES);
        uint4 codes = shared_at<uint4>(from);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            Widener<TYPE> widener(TYPE == CACHE_INT8 ? __shfl_sync(ALL_LANES, scales, 8 * pass + row) : 0);
#pragma unroll
            for (int piece = 0; piece < S::PIECES; piece++) {
                uint4 next = shared_at<uint4>(from + 2048 * min(2 * pass + piece + 1, 2 * PASSES - 1));
                widen_own_codes(widener, codes, to, pass * 8 * 128 + piece * S::PIECE_BYTES);
                codes = next;
            }
        }
    }

    __device__ __forceinline__ void run(const PagedAttention &p) {
        page = read_page(stages.pages, stages.visible, page_start(-1));
#pragma unroll 1
        for (int number = -1 - CODE_BUFFERS; number < 2 * stages.count; number++) {
            Fill fill(number);
            if (number >= -1 && fill.stage < stages.count) {
                Buffer<S> buffer(base, fill.operand, fill.stage);
                cp_async_wait<CODE_BUFFERS - 1>();
                mbarrier_wait_guarded(buffer.empty, buffer.parity ^ 1, p.guard);
                with_code_type(p.cache,
                               [&](auto type) { widen_into<decltype(type)::value>(buffer.address, number); });
                announce_values(buffer.full);
            }
            copy(p, number + CODE_BUFFERS);
        }
        watch_last_stage<S>(base, stages.count, p.guard);
    }
};

DEVICE void consume(const PagedAttention &p, const BlockWork &work, const BlockStages<S::POSITIONS> &stages,
                    uint32_t base, int warpgroup) {
    int row = threadIdx.x / 32 * 16;
    int index = row + threadIdx.x % 32 / 4;
    PageMask mask(p, work.tile, index);
    copy_queries<S::PIECES>(p, work, row, row, [&](int piece) { return base + piece * S::Q_PIECE_BYTES; });

    Consumer<S> consumer = {.base = base, .warpgroup = warpgroup, .score_scale = p.score_scale};
    consumer.main_loop(warp_uniform(stages.count), [&](int stage) {
        mask.apply(p, stages.visible, stages.first_position(stage), consumer.scores);
    });

#pragma unroll
    for (int which = 0; which < 2; which++, index += 8) {
        float running_sum = warp_reduce<4>(consumer.softmax.running_sum[which], Add());

        QueryResult result = find_result<S>(p, work, index);
        result.write_values(p, 0, which, consumer.acc, running_sum);
        if (threadIdx.x % 4 == 0) result.write_lse(consumer.softmax.running_max[which], running_sum);
    }
}
#endif

template <bool CODES>
static __global__ void __launch_bounds__(32 * TILE.warps, 1)
    paged_gqa_wgmma(const __grid_constant__ PagedAttention p, const __grid_constant__ CUtensorMap map) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t operands[];
    pdl_launch_dependents();
    uint32_t base = shared_address(operands);
    BlockWork work(p, blockIdx.x);
    BlockStages<S::POSITIONS> stages(p, work);
    if (!warp_uniform(stages.count)) return;
    init_pipeline<S>(base, CODES ? 4 : 1);

    int warpgroup = warp_uniform(threadIdx.x / 128);
    if (warpgroup == 2) {
        setmaxnreg_dec<40>();
        if constexpr (CODES)
            CodeProducer{.stages = stages, .base = base, .first_new = work.tile.position}.run(p);
        else if (warp_uniform(threadIdx.x) == 256 && elect_one())
            produce(p, &map, work, stages, base);
    } else {
        setmaxnreg_inc<232>();
        consume(p, work, stages, base, warpgroup);
    }
#endif
}

void launch_paged_gqa_wgmma(const Launch *launch, const PagedAttention *p) {
    if (PAGED_TILES[p->tile].codes)
        launch_kernel<paged_gqa_wgmma<true>>(launch, *p, CUtensorMap{});
    else
        launch_kernel<paged_gqa_wgmma<false>>(launch, *p, make_cache_map(p->cache));
}
