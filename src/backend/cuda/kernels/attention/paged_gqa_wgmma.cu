/* PagedAttention on Hopper, for many queries with heads of 128. A stage is two pages. */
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

static __global__ void __launch_bounds__(32 * TILE.warps, 1)
    paged_gqa_wgmma(const __grid_constant__ PagedAttention p, const __grid_constant__ CUtensorMap map) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t operands[];
    pdl_launch_dependents();
    uint32_t base = shared_address(operands);
    BlockWork work(p, blockIdx.x);
    BlockStages<S::POSITIONS> stages(p, work);
    if (!warp_uniform(stages.count)) return;
    init_pipeline<S>(base);

    int warpgroup = warp_uniform(threadIdx.x / 128);
    if (warpgroup == 2) {
        setmaxnreg_dec<40>();
        if (warp_uniform(threadIdx.x) == 256 && elect_one()) produce(p, &map, work, stages, base);
    } else {
        setmaxnreg_inc<232>();
        consume(p, work, stages, base, warpgroup);
    }
#endif
}

void launch_paged_gqa_wgmma(const Launch *launch, const PagedAttention *p) {
    launch_kernel<paged_gqa_wgmma>(launch, *p, make_cache_map(p->cache));
}
