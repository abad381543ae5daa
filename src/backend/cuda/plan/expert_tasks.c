#include "backend/cuda/plan/expert_tasks.h"

#include "backend/cuda/plan/fp8_tasks.h"
#include "backend/cuda/plan/gemv_tiling.h"

static Route route_of(const ExpertsOp *op) {
    Route route = op->route;
    route.tokens = op->input.rows;
    return route;
}

static size_t logit_count(const Route *route) { return (size_t)route->tokens * route->logit_stride; }

static int max_runs(const Route *route) {
    int pairs = route->tokens * route->top_k;
    int experts = MIN(pairs, route->expert_count);
    return experts + (route->tokens > route->run_rows ? (pairs - experts) / route->run_rows : 0);
}

/* Begins the buffers that the sort writes. */
static ExpertRows begin_sort(Planner *planner, const Route *route, View *sorted_rows) {
    int pairs = route->tokens * route->top_k;
    int resident = route->expert_count - route->experts_before - route->experts_after;
    *sorted_rows = planner_buffer(planner, BUFFER_SORTED_ROWS, pairs, 1);
    return (ExpertRows){.runs = planner_buffer(planner, BUFFER_EXPERT_RUNS, 1 + pairs, sizeof(ExpertRun)),
                        .tokens = planner_buffer(planner, BUFFER_SORTED_TOKENS, pairs, 1),
                        .pairs = pairs,
                        .run_count = route->max_runs,
                        .run_rows = route->run_rows,
                        .likely_experts = pairs >= route->expert_count ? resident : 0};
}

static void bind_sort(Task *task, Route *route, const ExpertRows *rows, View sorted_rows) {
    task->launch.shared_bytes = route_sort_words(route->tokens) * route->expert_count * (int)sizeof(int32_t);
    route->sorted_rows = task_writes(task, sorted_rows, rows->pairs);
    route->x_rows = task_writes(task, rows->tokens, rows->pairs);
    route->used_runs = task_writes(task, rows->runs, sizeof(int32_t));
    route->runs =
        task_writes(task, view_from(rows->runs, USED_RUNS_BYTES), rows->run_count * sizeof(ExpertRun));
}

ExpertRows plan_routing(Planner *planner, const ExpertsOp *op, Pending *pending) {
    enum { TOP_K_WARPS = 4 };
    const GpuMlp *experts = op->experts;
    Route route = route_of(op);
    int pairs = route.tokens * route.top_k;
    route.run_rows = choose_run_rows(planner->gpu, pairs, route.expert_count,
                                     experts->gate.codes | experts->up.codes | experts->down.codes);
    if (planner->tiling) route.run_rows = planner->tiling->tokens;
    bool fp8_inputs =
        experts_get_fp8_inputs(planner, experts) && routing_suits_fp8_inputs(pairs, route.expert_count);
    if (fp8_inputs) route.run_rows = fp8_tile_tokens(planner->gpu);
    route.max_runs = max_runs(&route);
    View sorted_rows;
    ExpertRows rows = begin_sort(planner, &route, &sorted_rows);
    rows.fp8_inputs = fp8_inputs;
    View ids = planner_buffer(planner, BUFFER_TOP_K_IDS, pairs, 1);
    View weights = planner_buffer(planner, BUFFER_TOP_K_WEIGHTS, pairs, 1);

    bool one_block = route.tokens <= ONE_BLOCK_ROUTE_TOKENS;
    Launch launch = launch_for_each(WARP_THREADS * route.tokens, WARP_THREADS * TOP_K_WARPS);
    if (one_block)
        launch =
            (Launch){.grid.x = 1,
                     .threads = MAX(WARP_THREADS * route.tokens, ROUND_UP(route.expert_count, WARP_THREADS))};
    Task *task = planner_add(planner, TASK_TOP_K, launch);
    task->reads = task->early_reads = BUFFER_BIT(BUFFER_BATCH);
    Route *arguments = &task->top_k;
    *arguments = route;
    arguments->logits = task_reads(task, op->logits, logit_count(&route));
    arguments->top_k_ids = task_writes(task, ids, pairs);
    arguments->top_k_weights = task_writes(task, weights, pairs);
    if (!one_block) {
        task = planner_add(
            planner, TASK_SORT_PAIRS,
            (Launch){.grid.x = CEIL_DIV(route.tokens, SORT_TOKENS), .threads = WARP_THREADS * SORT_WARPS});
        arguments = &task->sort_pairs;
        *arguments = route;
        arguments->top_k_ids = (int32_t *)task_reads(task, ids, pairs);
    }
    bind_sort(task, arguments, &rows, sorted_rows);
    *pending = (Pending){.add = {.rows = sorted_rows.data, .weights = weights.data, .terms = route.top_k},
                         .buffers = BUFFER_BIT(sorted_rows.id) | BUFFER_BIT(weights.id)};
    return rows;
}

/* Copies a row of x for each pair, in the order of the runs. */
static View gather_pairs(Planner *planner, View x, BufferId id, int width, const ExpertRows *rows,
                         const Pending *pending) {
    View gathered = planner_buffer(planner, id, rows->pairs, width);
    Task *task =
        planner_add(planner, TASK_GATHER_ROWS, launch_for_short_rows(rows->pairs, GATHER_ROW_THREADS));
    task->reads = BUFFER_BIT(BUFFER_SORTED_ROWS);
    task->gather_rows =
        (GatherRows){.x = task_reads(task, x, (size_t)rows->pairs / pending->add.terms * width),
                     .row_bytes = width * buffer_element_bytes(id),
                     .rows = task_reads(task, rows->tokens, rows->pairs),
                     .order = pending->add.rows,
                     .out = task_writes(task, gathered, gathered.elements)};
    return gathered;
}

/* TMA cannot gather rows, and a block's own threads are slower at it. So long runs that many blocks read are
 * copied first. A matrix with a column order gathers as it permutes. */
static void gather_long_runs(Planner *planner, GemmOp *gate_up, const GpuMatrix *gate,
                             const Pending *pending) {
    const ExpertRows *rows = gate_up->experts;
    GemmInput gathered = {.rows = rows->pairs};
    if (gate->orders) return;
    if (rows->fp8_inputs)
        gathered.fp8 = gather_pairs(planner, plan_fp8_input(planner, gate_up->input, gate->k),
                                    BUFFER_EXPERT_IN_FP8, fp8_row_bytes(gate->k), rows, pending);
    else if (planner->gpu->wgmma && rows->run_rows >= 128 && gate->n > 1024)
        gathered.x = gather_pairs(planner, gate_up->input.x, BUFFER_EXPERT_IN, gate->k, rows, pending);
    else
        return;
    gate_up->input = gathered;
    gate_up->gathers = false;
}

void plan_sorted_experts(Planner *planner, const ExpertsOp *op, const ExpertRows *rows, Pending *pending) {
    const GpuMlp *experts = op->experts;
    GemmOp gate_up = {.input = op->input, .experts = rows, .gathers = true};
    gather_long_runs(planner, &gate_up, &experts->gate, pending);
    gate_up.y = planner_buffer(planner, BUFFER_EXPERT_ACTIVATIONS, rows->pairs, experts->down.k);
    plan_gate_up(planner, experts, gate_up);

    ExpertRows known = *rows;
    known.likely_experts = 0; /* by now there is no need to guess */
    View out = planner_buffer(planner, BUFFER_EXPERT_OUT, rows->pairs, experts->down.n);
    plan_gemm(planner, (GemmOp){.matrix = &experts->down,
                                .input = {.x = gate_up.y, .rows = rows->pairs},
                                .y = out,
                                .experts = &known});
    pending->add.values = out.data;
    pending->buffers |= BUFFER_BIT(out.id);
}

enum { SHARED_WARPS = 4, ROUTED_WARPS = MAX_DOWN_WARPS - SHARED_WARPS, MAX_DOWN_STRIPS = 8 };

/* The direct kernels read an expert once for each of its tokens. From five tokens on, that pays only where
 * very few share one; or few, if a sorted run's rows leave the streaming GEMV too little room. */
static bool has_few_tokens(const Gpu *gpu, const GpuMlp *experts, const Route *route, int tokens) {
    _Static_assert((int)FEW_DIRECT_TOKENS <= NOTICE_TOKENS, "offloading announces no more");
    if (tokens <= FEW_DIRECT_TOKENS) return true;
    int experts_per_pair = gpu_has_small_sms(gpu) || has_long_rows(experts->down.n) ? 2 : 4;
    return tokens <= GEMV_TOKENS && experts_per_pair * tokens * route->top_k <= route->expert_count &&
           !experts->gate.offloaded;
}

bool runs_experts_directly(const Gpu *gpu, const ExpertsOp *op, int tokens) {
    const GpuMlp *experts = op->experts;
    int top_k = op->route.top_k;
    int shared_bytes = MAX(direct_up_shared_bytes(MAX_UP_WARPS, experts->down.n),
                           direct_down_shared_bytes(MAX_DOWN_WARPS, MAX_DOWN_STRIPS, top_k, experts->down.k));
    return uses_gemv(gpu) && has_few_tokens(gpu, experts, &op->route, tokens) && experts->fused &&
           !mlp_permutes(experts) && top_k <= ROUTED_WARPS &&
           shared_bytes + STATIC_SHARED_BYTES <= PORTABLE_SHARED_BYTES;
}

static ExpertSet expert_set(const GpuMatrix *matrix) {
    return (ExpertSet){.table = matrix->experts, .first = matrix->tiled, .step = matrix->expert_step};
}

static int up_blocks_per_sm(const Gpu *gpu, int warps, int hidden) {
    return gpu_resident_blocks(gpu, direct_up_shared_bytes(warps, hidden) + STATIC_SHARED_BYTES,
                               DIRECT_BLOCKS_PER_SM);
}

/* Where a block for each SM suffices, it asks for so much shared memory that no two meet on one. Otherwise
 * blocks that start early would pile up on the SMs that fall free first. */
static Launch direct_up_launch(const Gpu *gpu, const DirectMoe *moe, int *team) {
    int tokens = moe->route.tokens;
    int strips = CEIL_DIV(2 * moe->inner, STRIP_ROWS) * moe->route.top_k;
    int blocks = MAX(1, gpu->sms / tokens);
    int block_strips = CEIL_DIV(strips, blocks);
    bool one_wave = block_strips <= MAX_UP_WARPS;
    int max_warps = MAX_UP_WARPS;
    if (!one_wave) {
        /* Two smaller blocks on an SM keep more loads in flight than one large one. */
        while (max_warps > MAX_UP_WARPS / 2 &&
               up_blocks_per_sm(gpu, max_warps, moe->hidden) < DIRECT_BLOCKS_PER_SM)
            max_warps--;
        int wave = MAX(1, gpu->sms * up_blocks_per_sm(gpu, max_warps, moe->hidden) / tokens);
        int waves = CEIL_DIV(strips, wave * max_warps);
        block_strips = CEIL_DIV(strips, waves * wave);
        /* Three blocks of eight warps would fit an SM's registers, and upset those waves. */
        if (block_strips == 8 && max_warps > 8) block_strips++;
        blocks = CEIL_DIV(strips, block_strips);
    }
    *team = MIN(max_warps / block_strips, CEIL_DIV(moe->hidden, TILE_COLS));
    int warps = block_strips * *team;
    int shared_bytes = direct_up_shared_bytes(warps, moe->hidden);
    return (Launch){.grid = {.x = blocks, .y = tokens},
                    .threads = WARP_THREADS * warps,
                    .shared_bytes = MAX(shared_bytes, one_wave ? gpu_shared_limiting_to(gpu, 1) : 0)};
}

static Launch direct_down_launch(const Gpu *gpu, const DirectMoe *moe, DownGrid *grid) {
    enum { SHORT_DOWN_COLS = 512 };
    int top_k = moe->route.top_k;
    int strips = CEIL_DIV(moe->hidden, STRIP_ROWS);
    int shared_team = moe->shared.tiles ? SHARED_WARPS : 0;
    *grid = (DownGrid){.shared_team = shared_team,
                       .routed_team = (MAX_DOWN_WARPS - shared_team) / top_k,
                       .strips = MIN(MAX_DOWN_STRIPS, MAX(1, (strips + gpu->sms / 2) / gpu->sms))};
    int warps = grid->shared_team + top_k * grid->routed_team;
    if (gpu_has_small_sms(gpu) || moe->route.tokens > 2 || (moe->route.tokens > 1 && grid->strips > 1)) {
        /* Each block takes more strips, so that all tokens make whole waves. */
        int shared_bytes =
            direct_down_shared_bytes(warps, grid->strips, top_k, moe->inner) + STATIC_SHARED_BYTES;
        int wave =
            gpu->sms * gpu_resident_blocks(gpu, shared_bytes, DIRECT_BLOCKS_PER_SM * MAX_DOWN_WARPS / warps);
        int token_blocks = MAX(1, wave / moe->route.tokens);
        int waves = CEIL_DIV(strips, token_blocks * MAX_DOWN_STRIPS);
        grid->strips = CEIL_DIV(strips, waves * token_blocks);
    }
    Launch launch = {.grid = {.x = CEIL_DIV(strips, grid->strips), .y = moe->route.tokens},
                     .threads = WARP_THREADS * warps,
                     .shared_bytes = direct_down_shared_bytes(warps, grid->strips, top_k, moe->inner)};
    /* So short a kernel loses more to its neighbours' early loads than it gains by its own. */
    if (launch.grid.x * launch.grid.y <= gpu->sms && grid->strips * moe->inner <= SHORT_DOWN_COLS &&
        !gpu_has_small_sms(gpu))
        gpu_limit_occupancy(gpu, &launch, 1);
    return launch;
}

/* What passes from the first direct kernel to the second. */
typedef struct {
    View ids, weights, activations;
    bool writes_top_k, repeats_top_k;
} DirectBuffers;

static void add_direct_up(Planner *planner, const ExpertsOp *op, DirectMoe moe,
                          const DirectBuffers *buffers) {
    const GemmInput *input = &op->input;
    int team = 0;
    Task *task = planner_add(planner, TASK_DIRECT_UP, direct_up_launch(planner->gpu, &moe, &team));
    task->matrices[0] = &op->experts->gate;
    task->reads = matrix_buffers(&op->experts->gate);
    const void *x = task_reads(task, input->x, (size_t)input->rows * moe.hidden);
    task->optional_reads = BUFFER_BIT(input->x.id);
    if (input->norm.kind == NORM_NONE)
        moe.x = x;
    else
        moe.norm =
            (InputNorm){.weight = input->norm.weight, .eps = input->norm.eps, .x = x, .stride = moe.hidden};
    moe.route.logits = task_reads(task, op->logits, logit_count(&moe.route));
    if (buffers->writes_top_k) {
        moe.route.top_k_ids = task_writes(task, buffers->ids, buffers->ids.elements);
        moe.route.top_k_weights = task_writes(task, buffers->weights, buffers->weights.elements);
        task->early_writes = task->writes;
    }
    moe.activations = task_writes(task, buffers->activations, buffers->activations.elements);
    task->direct_up = (DirectUp){.moe = moe,
                                 .team = team,
                                 .prefetches_down = input->rows == 1 && gpu_has_small_sms(planner->gpu),
                                 .writes_top_k = buffers->writes_top_k,
                                 .next_attention = op->next_attention,
                                 .fetched = op->fetched};
    task->direct_up.next_attention.blocks = MIN(op->next_attention.blocks, task->launch.grid.x);
    if (!op->next_attention.blocks) return;
    task->early_reads = BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_PAGE_TABLES);
    task->reads |= task->early_reads;
}

void plan_direct_experts(Planner *planner, const ExpertsOp *op, SharedDown shared, View residual) {
    enum { FEW_EXPERTS = 160 };
    const GpuMlp *experts = op->experts;
    DirectMoe moe = {.route = route_of(op),
                     .up = expert_set(&experts->gate),
                     .down = expert_set(&experts->down),
                     .hidden = experts->down.n,
                     .inner = experts->down.k,
                     .limit = experts->limit};
    size_t tokens = moe.route.tokens;
    size_t pairs = tokens * moe.route.top_k;
    DirectBuffers buffers = {.ids = op->top_k_ids, .weights = op->top_k_weights};
    if (!op->fetched.board.notices) {
        buffers.ids = planner_buffer(planner, BUFFER_TOP_K_IDS, pairs, 1);
        buffers.weights = planner_buffer(planner, BUFFER_TOP_K_WEIGHTS, pairs, 1);
        /* The second kernel may find the top-k again rather than wait for it to be written. In whole models
         * on an H100, that pays unless there are many experts and a shared one, or it has no room to start
         * early. */
        buffers.repeats_top_k = tokens == 1 && !gpu_has_small_sms(planner->gpu) &&
                                (moe.route.expert_count <= FEW_EXPERTS || !shared.down);
        buffers.writes_top_k = !buffers.repeats_top_k;
    }
    buffers.activations = planner_buffer(planner, BUFFER_EXPERT_ACTIVATIONS, pairs, moe.inner);
    add_direct_up(planner, op, moe, &buffers);

    if (shared.down) moe.shared = shared.down->tiled;
    DownGrid grid;
    Task *task = planner_add(planner, TASK_DIRECT_DOWN, direct_down_launch(planner->gpu, &moe, &grid));
    task->matrices[0] = &experts->down;
    task->matrices[1] = shared.down;
    task->reads = task->early_reads = matrix_buffers(&experts->down);
    if (buffers.repeats_top_k) {
        moe.route.logits = task_reads_early(task, op->logits, logit_count(&moe.route));
    } else {
        moe.route.top_k_ids = (int32_t *)task_reads_early(task, buffers.ids, pairs);
        moe.route.top_k_weights = (float *)task_reads(task, buffers.weights, pairs);
    }
    moe.activations = (Bf16 *)task_reads(task, buffers.activations, pairs * moe.inner);
    if (shared.down) moe.shared_activations = task_reads(task, shared.activations, tokens * moe.inner);
    if (shared.down && shared.gate.elements)
        moe.shared_gate = task_reads(task, shared.gate, (tokens - 1) * moe.route.logit_stride + 1);
    moe.residual = task_updates(task, residual, tokens * moe.hidden);
    task->direct_down = (DirectDown){.moe = moe, .grid = grid, .repeats_top_k = buffers.repeats_top_k};
}
