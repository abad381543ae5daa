/* The FP8 GEMM for Hopper. It has the ring and the scheduler of wgmma.cuh. At twice the rate, L2 could not
 * deliver x to every block, so two blocks always share it by multicast. */
#include "backend/cuda/kernels/gemm/fp8_loops.cuh"
#include "backend/cuda/kernels/gemm/fp8_relay.cuh"
#include "backend/cuda/kernels/gemm/split_k.cuh"
#include "backend/cuda/kernels/gemm/wgmma_producer.cuh"

/* With what WgmmaShape gives the ring and the weights' loader. */
template <CodeType CODE_> struct Fp8Shape {
    using L = Layout<CODE_>;
    static constexpr CodeType CODE = CODE_;
    static constexpr Fp8Layout LAYOUT = fp8_layout(CODE, true);
    static constexpr int TOKENS = FP8_WGMMA_TOKENS;
    static constexpr int TILES = TOKENS / 8;
    static constexpr int CONSUMER_WARPGROUPS = (int)FP8_TILE_ROWS / TILE_ROWS;
    static constexpr int CONSUMER_THREADS = 128 * CONSUMER_WARPGROUPS;
    static constexpr int CLUSTER = FP8_WGMMA_CLUSTER;
    static constexpr int HALVES = 2;
    static constexpr int STRIP_BYTES = L::STRIP_BYTES;
    static constexpr int X_BYTES = LAYOUT.x_bytes;
    static constexpr int PIECE_BYTES = LAYOUT.piece_bytes;
    static constexpr int STAGE_BYTES = LAYOUT.stage_bytes;
    static constexpr int STAGES = LAYOUT.stages;
    static constexpr bool RELAYS = LAYOUT.relays;
    static constexpr int SCALES_AT = STAGES * (STAGE_BYTES + WGMMA_STAGE_HEADER_BYTES);
    static constexpr int RESULTS_AT = SCALES_AT + CONSUMER_THREADS / 32 * TOKENS * sizeof(float);
};

/* An expert's last run often fills under half of the tile. The other half is then neither loaded nor
 * multiplied. Each block of the cluster loads a box of each half. */
constexpr int HALF_TOKENS = FP8_WGMMA_TOKENS / 2;
constexpr int BOX_TOKENS = HALF_TOKENS / FP8_WGMMA_CLUSTER;

#if HOPPER_CODE
/* One thread calls it. The tensor map counts in pairs of codes. */
template <typename S> DEVICE void produce(const Fp8Gemm &fp8, const CUtensorMap *x, Ring<S> ring) {
    const Gemm &p = fp8.gemm;
    pdl_wait();
    TileScheduler scheduler(p, S::CLUSTER * FP8_TILE_ROWS, TILE_COLS,
                            p.experts ? *p.used_runs : CEIL_DIV(p.m, S::TOKENS), fp8.splits, S::CLUSTER);
    for (TileScheduler::Work work; scheduler.next(work);) {
        TokenTile token_tile = find_token_tile(p, work.token_tile, S::TOKENS);
        if (token_tile.count == 0) continue;
        WeightLoader<S> weights(p, token_tile, work);
        bool both_halves = token_tile.count > HALF_TOKENS;
        if (!both_halves) weights.stage_bytes -= S::X_BYTES / 2;
#pragma unroll 1
        for (int stage = work.begin; stage < work.end; stage++, ring.advance()) {
            mbarrier_wait_guarded(ring.empty(), ring.parity ^ 1, p.guard);
            weights.load(ring);
            weights.advance();
#pragma unroll
            for (int half = 0; half <= both_halves; half++) {
                int token = half * HALF_TOKENS + blockIdx.x % S::CLUSTER * BOX_TOKENS;
                tma_load_multicast(ring.address() + token * TILE_COLS, x, token_tile.first + token,
                                   stage * TILE_COLS / 2, ring.full());
            }
        }
    }
    produce_end(p, ring);
    wait_for_consumers(p, ring);
}

/* A consumer warp's whole life. It has one strip of each output tile. */
template <typename S> DEVICE void consume(const Fp8Gemm &fp8, uint8_t *shared, Ring<S> ring) {
    const Gemm &p = fp8.gemm;
    pdl_wait();
    pdl_launch_dependents(); /* for late_trigger; a second trigger does nothing */
    int warp = warp_uniform(threadIdx.x / 32);
    int lane = threadIdx.x % 32;
    float *scales = (float *)(shared + S::SCALES_AT) + warp * S::TOKENS;
    ResultRelay relay(shared + S::RESULTS_AT, warp / 4);
    bool relays = S::RELAYS && ResultRelay::serves(p);
    for (;;) {
        /* A tile's first stage brings its header. The tokens' scales arrive during the main loop. */
        mbarrier_wait(ring.full(), ring.parity);
        TileHeader header = *ring.header();
        int count = warp_uniform(header.stages);
        if (count == 0) break;
        int first = warp_uniform(header.first);
        int tokens = warp_uniform(header.count);
        int strip = warp_uniform(header.strip);
        int partials = warp_uniform(header.partials);
#pragma unroll
        for (int i = lane; i < lane + S::TOKENS; i += 32)
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(scales + i)),
                         "l"(find_token_scale(fp8, first, tokens, i))
                         : "memory");
        cp_async_commit();

        float acc[1][S::TILES][4] = {};
        StripReader<S> reader(shared, warp_uniform(header.has_zeros), warp);
        auto run = [&](auto width) {
            if constexpr (S::CODE != CODE_FP8) /* operands take long to make */
                rescale_between_stages<S, width.value>(reader, count, ring, acc[0]);
            else
                add_scaled_stages<S, width.value>(reader, count, ring, acc[0]);
        };
        if (tokens > HALF_TOKENS)
            run(std::integral_constant<int, S::TOKENS>());
        else if (tokens > HALF_TOKENS / 2)
            run(std::integral_constant<int, HALF_TOKENS>());
        else
            run(std::integral_constant<int, HALF_TOKENS / 2>());
        cp_async_wait<0>();
        __syncwarp(); /* the other lanes' scales have landed too */

        /* Publish partial sums, or else do the fix-up and the epilogue, as in wgmma.cuh. */
        int own_partial =
            warp * gridDim.x + blockIdx.x % S::CLUSTER * gridDim.x / 2 + blockIdx.x / S::CLUSTER;
        if (partials < 0) {
            publish_partial_sums(p.split_k, own_partial, tokens, acc);
        } else {
            add_partial_sums(p, own_partial + 1, partials, tokens, acc);
#pragma unroll
            for (int i = 0; i < S::TILES; i++)
                apply_token_scales<S::CODE>(((const float2 *)scales)[4 * i + lane % 4], acc[0][i]);
            if (relays)
                relay.write(p, first, tokens, strip + warp, acc[0]);
            else
                epilogue(p, TokenTile{.first = first, .count = tokens}, strip + warp, acc[0]);
        }
        __syncwarp();
    }
    if (relays) relay.end();
}
#endif

template <typename S>
static __global__ void __launch_bounds__(FP8_WGMMA_THREADS, 1)
    fp8_wgmma_gemm(const __grid_constant__ Fp8Gemm p, const __grid_constant__ CUtensorMap x) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t stages[];
    if (!p.gemm.late_trigger) pdl_launch_dependents();

    /* An empty mbarrier counts the consumer threads, and the peer's consumer warps. */
    Ring<S> ring = {.base = (uint32_t)warp_uniform(shared_address(stages))};
    if (threadIdx.x < S::STAGES) {
        Ring<S> own = {.base = ring.base, .stage = (int)threadIdx.x};
        mbarrier_init(own.full(), 1);
        mbarrier_init(own.empty(), S::CONSUMER_THREADS + S::CONSUMER_THREADS / 32);
        fence_proxy_async();
    }
    __syncthreads(); /* the mbarriers are initialized */
    cluster_sync();  /* and the peer's too */

    if (warp_uniform(threadIdx.x / 128) == S::CONSUMER_WARPGROUPS) {
        setmaxnreg_dec<40>();
        if (warp_uniform(threadIdx.x) == S::CONSUMER_THREADS && elect_one()) produce(p, &x, ring);
        /* The next two warps each carry a consumer warpgroup's results. */
        int served = warp_uniform(threadIdx.x / 32 % 4) - 1;
        if (S::RELAYS && served >= 0 && served < S::CONSUMER_WARPGROUPS && ResultRelay::serves(p.gemm)) {
            ResultRelay relay(stages + S::RESULTS_AT, served);
            if (p.gemm.epilogue == EPILOGUE_GLU)
                relay.carry<4>(p.gemm);
            else
                relay.carry<8>(p.gemm);
        }
    } else {
        setmaxnreg_inc<232>();
        consume(p, stages, ring);
    }
    cluster_sync(); /* the peer may still be arriving at this block's empty mbarriers */
#endif
}

void launch_fp8_wgmma_gemm(const Launch *launch, const Fp8Gemm *p) {
    const Gemm &gemm = p->gemm;
    CUtensorMap x = make_tensor_map((const Bf16 *)p->x, gemm.m, fp8_scale_at(gemm.k) / 2,
                                    fp8_row_bytes(gemm.k) / 2, BOX_TOKENS);
    with_fp8_operand_code(gemm.weights.code, [&](auto code) {
        launch_kernel<fp8_wgmma_gemm<Fp8Shape<code.VALUE>>>(launch, *p, x);
    });
}
