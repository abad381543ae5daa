/* The shapes that the mma kernels over the paged KV cache are built in. */
#include "backend/cuda/kernels/attention/paged_decode.cuh"
#include "backend/cuda/kernels/attention/paged_prefill.cuh"

void launch_paged_attention(const Launch *launch, const PagedAttention *p) {
    with_index<COUNT_OF(PAGED_TILES)>(p->tile, [&](auto index) {
        constexpr PagedTile T = PAGED_TILES[index.value];
        if constexpr (T.wgmma) {
            CHECK(false);
        } else if constexpr (T.codes) {
            launch_paged_decode_codes(launch, p);
        } else if constexpr (T.specialized) {
            launch_paged_latent_mma(launch, p);
        } else if constexpr (T.team) {
            using S = PrefillShape<T.key_dim, T.queries, T.warps, T.team, T.positions, T.stages>;
            static_assert(S::SHARED_BYTES == paged_shared_bytes(T));
            launch_kernel<paged_prefill<S>>(launch, *p);
        } else {
            using S = DecodeShape<T.key_dim, T.value_dim, T.queries, T.warps, T.positions, T.stages>;
            static_assert(S::SHARED_BYTES == paged_shared_bytes(T));
            launch_kernel<paged_decode<S>>(launch, *p);
        }
    });
}
