/* The flags of `vllm serve` that do nothing here: those that cannot change a result, and those that are
 * refused. tools/record_vllm_flags.py lists a newer vLLM's, and the tests then name any that are in no table.
 */
#include "cli/flags/flag_table.h"

#define ONLY_TEXT "leave it out; nibble only generates text"
#define ONLY_HTTP "use the HTTP routes"
#define ONE_SERVER "leave it out; one server does both prefill and decoding"
#define NO_PYTHON "nibble runs no Python, so "
#define NO_SUCH_FIELD "leave it out; replies have no such field"
#define MERGE_ADAPTERS "merge the adapter into the model, and serve that"
#define ONLY_EXPERTS "use --cpu-offload-gb alone, which keeps routed experts in host memory"

// clang-format off
#define SWITCH(name) {name, .type = FLAG_BOOL}
#define VALUE(name) {name, .type = FLAG_TEXT}
#define VALUES(name) {name, .type = FLAG_TEXTS}
// clang-format on

const Flag NO_EFFECT_FLAGS[] = {
    /* The tensors decide the format and the precision. Values that would change either are not among these.
     */
    {"dtype", FLAG_TEXT, .choices = "auto|half|float16|bfloat16",
     .help = "nibble computes in 16 bits or more"},
    {"quantization", FLAG_TEXT, .alias = "q", .help = "to round a 16-bit checkpoint, use --quantize-on-load",
     .choices = "awq|auto_awq|awq_marlin|gptq|auto_gptq|gptq_marlin|moe_wna16|humming|compressed-tensors|"
                "auto-round|inc|fp8|modelopt|modelopt_fp4|modelopt_mixed"},

    /* These values are what nibble does anyway. */
    {"runner", FLAG_TEXT, .choices = "auto|generate", .help = ONLY_TEXT},
    {"convert", FLAG_TEXT, .choices = "auto|none", .help = ONLY_TEXT},
    {"anthropic-disabled-thinking-effort", FLAG_TEXT, .choices = "auto|none",
     .help = "have the client ask for a low effort instead of disabling thinking"},

    // clang-format off
    /* Images, audio and video, which nibble's models do not take. */
    SWITCH("disable-chunked-mm-input"), SWITCH("enable-mm-embeds"), SWITCH("interleave-mm-strings"),
    SWITCH("language-model-only"), SWITCH("mm-device-do-normalize"),
    SWITCH("mm-encoder-fp8-scale-save-every-wrap"), SWITCH("skip-mm-profiling"),
    SWITCH("trust-request-mm-kwargs"), VALUE("allowed-local-media-path"), VALUE("ec-events-config"),
    VALUE("ec-manager-config"), VALUE("encoder-cache-size"), VALUE("limit-mm-per-prompt"),
    VALUE("media-io-kwargs"), VALUE("mm-encoder-attn-backend"), VALUE("mm-encoder-attn-dtype"),
    VALUE("mm-encoder-fp8-scale-path"), VALUE("mm-encoder-fp8-scale-save-margin"),
    VALUE("mm-encoder-fp8-scale-save-path"), VALUE("mm-encoder-tp-mode"), VALUE("mm-hasher-algorithm"),
    VALUE("mm-ipc-gpu-memory-gb"), VALUE("mm-processor-cache-gb"), VALUE("mm-processor-cache-type"),
    VALUE("mm-processor-device"), VALUE("mm-processor-kwargs"), VALUE("mm-shm-cache-buffer-name"),
    VALUE("mm-shm-cache-max-object-size-mb"), VALUE("mm-tensor-ipc"), VALUE("mm-tensor-refs-config"),
    VALUE("video-pruning-method"), VALUE("video-pruning-rate"), VALUES("allowed-media-domains"),

    /* Layers that nibble's models do not have. */
    SWITCH("enable-flash-late-interaction"), SWITCH("enable-hc-sp"),
    SWITCH("enable-mamba-cache-stochastic-rounding"), SWITCH("enable-mamba-shared-prefix-checkpoint"),
    SWITCH("kv-sharing-fast-prefill"), SWITCH("swa-bounded-replay"), SWITCH("use-replayssm"),
    VALUE("engram-config"), VALUE("gdn-prefill-backend"), VALUE("kda-decode-backend"),
    VALUE("kda-prefill-backend"), VALUE("mamba-backend"), VALUE("mamba-block-size"),
    VALUE("mamba-cache-dtype"), VALUE("mamba-cache-philox-rounds"), VALUE("mamba-prefill-backend"),
    VALUE("mamba-ssm-cache-dtype"), VALUE("mamba-ssu-algorithm"), VALUE("replayssm-buffer-len"),
    VALUE("sparse-indexer-topk-backend"),

    /* Details of the missing features below. */
    SWITCH("aggregate-engine-logging"), {"data-parallel-external-lb", FLAG_BOOL, .alias = "dpe"},
    {"data-parallel-hybrid-lb", FLAG_BOOL, .alias = "dph"},
    {"data-parallel-multi-port-external-lb", FLAG_BOOL, .alias = "dpm"}, SWITCH("dcp-q-replicate"),
    SWITCH("disable-nccl-for-dp-synchronization"), SWITCH("enable-elastic-ep"),
    SWITCH("enable-fault-tolerance"), SWITCH("enable-lora-embedding-modules"),
    SWITCH("enable-mixed-moe-lora-format"), SWITCH("enable-moe-shared-loras"), SWITCH("enable-prefill-hold"),
    SWITCH("enable-tower-connector-lora"), SWITCH("fully-sharded-loras"), SWITCH("specialize-active-lora"),
    VALUE("aux-output-config"), VALUE("cp-kv-cache-interleave-size"),
    {"data-parallel-address", FLAG_TEXT, .alias = "dpa"},
    {"data-parallel-backend", FLAG_TEXT, .alias = "dpb"},
    VALUE("data-parallel-coordinator-startup-timeout-seconds"),
    {"data-parallel-rank", FLAG_TEXT, .alias = "dpn"}, {"data-parallel-rpc-port", FLAG_TEXT, .alias = "dpp"},
    {"data-parallel-size-local", FLAG_TEXT, .alias = "dpl"},
    {"data-parallel-start-rank", FLAG_TEXT, .alias = "dpr"}, VALUE("data-parallel-supervisor-port"),
    VALUE("dbo-decode-token-threshold"), VALUE("dbo-schedule"),
    VALUE("dcp-comm-backend"), VALUE("dcp-kv-cache-interleave-size"),
    VALUE("dp-supervisor-probe-failure-threshold"), VALUE("dp-supervisor-probe-interval-s"),
    VALUE("dp-supervisor-probe-timeout-s"), VALUE("dp-sync-interval"), VALUE("elastic-ep-max-dp-size"),
    VALUE("endpoint-plugin-stop-timeout"), VALUE("fault-tolerance-config"), VALUE("kv-offloading-backend"),
    VALUE("lora-dtype"), VALUE("lora-split-k-reduction"), VALUE("max-async-kv-loads-per-step"),
    VALUE("max-cpu-loras"), VALUE("max-expert-lora-rank"), VALUE("max-lora-cls-labels"),
    VALUE("max-lora-rank"), VALUE("max-loras"), VALUE("max-num-inflight-kv-loads"), VALUE("offload-backend"),
    VALUE("offload-num-in-group"), VALUE("offload-prefetch-step"), VALUE("pp-microbatch-min-tokens"),
    VALUE("prefill-hold-max-wait"), VALUE("prefill-hold-ttft-weight"), VALUE("ubatch-size"),
    VALUES("lora-target-modules"),

    /* Routes and request fields that nibble refuses with or without these. */
    SWITCH("cohere-is-reasoning-model"), SWITCH("disable-fastapi-docs"), SWITCH("enable-nccl-comm-suspend"),
    SWITCH("enable-offline-docs"), SWITCH("enable-prompt-embeds"), SWITCH("enable-prompt-token-ids"),
    SWITCH("enable-scale-out"), SWITCH("enable-sleep-mode"), SWITCH("sleep-mode-offload-cudagraph"),
    VALUE("cohere-format"), VALUE("profiler-config"), VALUE("sleep-mode-backend"),
    VALUES("sleep-preserve-parameter-names"),

    /* Logs and metrics that nibble does not write, and counts that it always reports. */
    SWITCH("cudagraph-metrics"), SWITCH("disable-log-requests"), SWITCH("enable-layerwise-nvtx-tracing"),
    SWITCH("enable-logging-iteration-details"), SWITCH("enable-mfu-metrics"),
    SWITCH("enable-prompt-tokens-details"), SWITCH("enable-server-load-tracking"),
    SWITCH("jit-monitor-verbose"), SWITCH("kv-cache-metrics"), SWITCH("log-error-stack"),
    SWITCH("ray-workers-use-nsight"), VALUE("custom-histogram-buckets"), VALUE("fingerprint-mode"),
    VALUE("jit-monitor-mode"), VALUE("kv-cache-metrics-sample"), VALUE("kv-events-config"),
    VALUE("otlp-traces-endpoint"),
    VALUE("show-hidden-metrics-for-version"), VALUE("uvicorn-log-level"), VALUE("watchdog-config"),
    VALUES("collect-detailed-traces"),

    /* Ranks are always nibble's own processes, and it deals out the experts. */
    SWITCH("enable-batch-sharded-sampling"),
    SWITCH("enable-ep-weight-filter"), SWITCH("enable-eplb"), SWITCH("enable-shm-tensor-arena"),
    SWITCH("numa-bind"), VALUE("all2all-backend"), VALUE("all2all-timeout-seconds"),
    {"api-server-count", FLAG_TEXT, .alias = "asc"}, VALUE("cpu-distributed-timeout-seconds"),
    VALUE("distributed-executor-backend"), VALUE("eplb-config"), VALUE("expert-placement-strategy"),
    VALUE("headless-client-handshake-address"), VALUES("numa-bind-cpus"), VALUES("numa-bind-nodes"),

    /* Loading. */
    SWITCH("allow-deprecated-quantization"), SWITCH("release-weight-page-cache"),
    SWITCH("shuffle-safetensors-files"), SWITCH("trust-remote-code"), SWITCH("use-tqdm-on-load"),
    VALUE("code-revision"), VALUE("config-format"), VALUE("max-parallel-loading-workers"),
    VALUE("model-impl"), VALUE("model-loader-extra-config"), VALUE("model-share-config"),
    VALUE("pt-load-map-location"), VALUE("safetensors-load-strategy"),
    VALUE("safetensors-prefetch-block-size"), VALUE("safetensors-prefetch-num-threads"),
    VALUE("tokenizer-mode"), VALUES("ignore-patterns"),

    /* Scheduling and the layout of the cache, which change only when a result comes. */
    SWITCH("async-scheduling"), SWITCH("disable-hybrid-kv-cache-manager"),
    SWITCH("enable-extensible-kv-cache"), SWITCH("long-prefill-token-threshold-adaptive"),
    SWITCH("scheduler-reserve-full-isl"), VALUE("async-scheduling-depth"), VALUE("block-size"),
    VALUE("cache-aware-admission-threshold"), VALUE("cache-aware-admission-window"),
    VALUE("max-num-active-seqs"), VALUE("max-num-scheduled-tokens"), VALUE("num-gpu-blocks-override"),
    VALUE("prefill-schedule-interval"), VALUE("prefix-cache-retention-interval"),
    VALUE("prefix-caching-hash-algo"), VALUE("prefix-match-unit"), VALUE("swap-space"), VALUE("watermark"),

    /* Python, torch and choices of kernel. */
    SWITCH("disable-cascade-attn"), SWITCH("enable-cumem-allocator"), SWITCH("enable-flashinfer-autotune"),
    SWITCH("enforce-eager"), SWITCH("fail-on-environ-validation"), SWITCH("monokernel"),
    SWITCH("use-fp64-gumbel"), VALUE("additional-config"), VALUE("attention-backend"),
    {"attention-config", FLAG_TEXT, .alias = "ac"}, {"compilation-config", FLAG_TEXT, .alias = "cc"},
    VALUE("guided-decoding-backend"), VALUE("h11-max-header-count"), VALUE("h11-max-incomplete-event-size"),
    VALUE("ir-op-priority"), VALUE("kernel-config"), VALUE("linear-backend"),
    VALUE("max-cudagraph-capture-size"), VALUE("max-tokenize-tokens"), VALUE("moe-backend"),
    {"optimization-level", FLAG_TEXT, .alias = "O"}, VALUE("performance-mode"), VALUE("renderer-num-workers"),
    VALUES("cudagraph-capture-sizes"),

    /* Earlier versions had these, and model cards still give them. */
    SWITCH("disable-frontend-multiprocessing"), SWITCH("enable-reasoning"), VALUE("max-seq-len-to-capture"),
    VALUE("num-scheduler-steps"),
    // clang-format on
    {0},
};

const Flag MISSING_FLAGS[] = {
    {"pipeline-parallel-size", FLAG_INT, "1",
     "multiply --tensor-parallel-size by it instead, with --nnodes, --node-rank and --master-addr for "
     "several machines",
     .alias = "pp"},
    {"data-parallel-size", FLAG_INT, "1",
     "start a server for each replica, with its own --device-ids and --port, or raise --tensor-parallel-size",
     .alias = "dp"},
    {"prefill-context-parallel-size", FLAG_INT, "1", "multiply --tensor-parallel-size by it instead",
     .alias = "pcp"},

    {"cpu-offload-params", FLAG_TEXTS, .help = ONLY_EXPERTS},
    {"offload-group-size", FLAG_INT, "0", .help = ONLY_EXPERTS},
    {"offload-params", FLAG_TEXTS, .help = ONLY_EXPERTS},
    {"kv-transfer-config", FLAG_JSON, .help = ONE_SERVER},
    {"ec-transfer-config", FLAG_JSON, .help = ONE_SERVER},
    {"weight-transfer-config", FLAG_JSON, .help = "save the new weights and start the server again"},
    {"tokens-only", FLAG_BOOL, "false", .help = "use --skip-tokenizer-init and /v1/completions"},
    {"grpc", FLAG_BOOL, "false", .help = ONLY_HTTP},
    {"grpc-port", FLAG_INT, .help = ONLY_HTTP},
    {"enable-ssl-refresh", FLAG_BOOL, "false",
     .help = "leave it out, and restart after renewing the certificate"},
    {"checkpoint-prepare-on-startup", FLAG_BOOL, "false",
     .help = "leave it out, and start the server when it is needed"},

    {"enable-lora", FLAG_BOOL, "false", .help = MERGE_ADAPTERS},
    {"lora-modules", FLAG_TEXTS, .help = MERGE_ADAPTERS},
    {"default-mm-loras", FLAG_JSON, .help = MERGE_ADAPTERS},
    {"tool-parser-plugin", FLAG_TEXT, .help = NO_PYTHON "name a built-in --tool-call-parser"},
    {"reasoning-parser-plugin", FLAG_TEXT, .help = NO_PYTHON "name a built-in --reasoning-parser"},
    {"logits-processors", FLAG_TEXTS,
     .help = NO_PYTHON "use a request's logit_bias, bad_words or structured_outputs"},
    {"middleware", FLAG_TEXT, .help = NO_PYTHON "put a proxy in front"},
    {"io-processor-plugin", FLAG_TEXT, .help = NO_PYTHON "put a proxy in front"},
    {"scheduler-cls", FLAG_TEXT, .help = NO_PYTHON "use --scheduling-policy"},
    {"worker-cls", FLAG_TEXT, "auto", .help = NO_PYTHON "leave it out"},
    {"worker-extension-cls", FLAG_TEXT, .help = NO_PYTHON "leave it out"},
    {"model-class-overrides", FLAG_JSON, .help = NO_PYTHON "leave it out"},
    {"tool-server", FLAG_TEXT, .help = "have the client run the tools"},

    {"pooler-config", FLAG_JSON, .help = ONLY_TEXT},
    {"diffusion-config", FLAG_JSON, .help = ONLY_TEXT, .alias = "dc"},
    {"mm-encoder-only", FLAG_BOOL, "false", .help = ONLY_TEXT},
    {"hf-config-path", FLAG_TEXT, .help = "give the keys that differ with --hf-overrides"},
    {"rope-scaling", FLAG_JSON, .help = "give it as \"rope_scaling\" in --hf-overrides"},
    {"quantization-config", FLAG_JSON, .help = "use --quantize-on-load, or a quantized checkpoint"},
    {"kv-cache-dtype-skip-layers", FLAG_TEXTS, .help = "choose one --kv-cache-dtype for all layers"},
    {"disable-sliding-window", FLAG_BOOL, "false",
     .help = "set --max-model-len to the window's size instead"},
    {"enable-chunked-prefill", FLAG_BOOL, "true", .help = "raise --max-num-batched-tokens instead"},

    {"logprobs-mode", FLAG_TEXT, "raw_logprobs",
     .help = "leave it out; logprobs are those before sampling settings"},
    {"return-tokens-as-token-ids", FLAG_BOOL, "false",
     .help = "send return_tokens_as_token_ids with each request"},
    {"masked-token-ids", FLAG_TEXTS, .help = "send a logit_bias of -100 for them with each request"},
    {"watermark-config", FLAG_JSON, .help = "leave it out; nibble does not mark its text"},
    {"response-role", FLAG_TEXT, "assistant", .help = "leave it out; replies have the role assistant"},
    {"reasoning-config", FLAG_JSON, .help = "leave it out; --reasoning-parser knows the model's markers"},
    {"reasoning-effort-map", FLAG_JSON,
     .help = "leave it out; an effort becomes the nearest that the template knows"},
    {"tool-strict-level", FLAG_TEXT, "auto", .help = "mark the tools as strict in the request"},
    {"enable-return-routed-experts", FLAG_BOOL, "false", .help = NO_SUCH_FIELD},
    {"return-sampling-mask", FLAG_BOOL, "false", .help = NO_SUCH_FIELD},
    {"enable-trace-replay", FLAG_BOOL, "false", .help = "score the tokens with prompt_logprobs instead"},
    {"fingerprint-value", FLAG_TEXT, .help = NO_SUCH_FIELD},
    {"enable-per-request-metrics", FLAG_BOOL, "false", .help = "read /metrics instead"},
    {"per-request-spec-decode-metrics", FLAG_TEXT, "none", .help = "read /metrics instead"},
    {0},
};
