#include "cli/flags/flag_table.h"

#include "model/program.h"

#define RANGE(low, high) .min = (low), .max = (high)

enum { MOST_TOKENS = 1 << 24, MOST_SEQUENCES = 4096 };

static const Flag MODEL_FLAGS[] = {
    {"model", FLAG_TEXT, .help = NULL},
    {"config", FLAG_TEXT, .help = "a YAML file of flags; the command line wins"},
    {"revision", FLAG_TEXT, .help = "a branch, tag or commit of a Hugging Face id"},
    {"download-dir", FLAG_TEXT, .help = "instead of the Hugging Face cache"},
    {"hf-token", FLAG_TEXT, .help = "for a gated or private model; or set HF_TOKEN", .may_be_bare = true},
    {"quantize-on-load", FLAG_TEXT, .help = "4 or 8: round 16-bit matrices to so many bits",
     .choices = "4|8"},
    {"load-format", FLAG_TEXT, "auto", .help = "dummy makes random weights from config.json",
     .choices = "auto|dummy|safetensors|fastsafetensors|instanttensor|runai_streamer|hf"},
    {"hf-overrides", FLAG_JSON, .help = "JSON laid over config.json"},
    {"seed", FLAG_INT, "0", .help = "for sampling and for dummy weights"},
    {0},
};

static const Flag DEVICE_FLAGS[] = {
    {"device", FLAG_TEXT, "auto", .help = "auto, cpu or cuda", .choices = "auto|cpu|cuda"},
    {"device-ids", FLAG_TEXT, .help = "the GPUs to use, such as 2,3"},
    {"threads", FLAG_INT, "0", .help = "on the CPU; 0 is one for each processor", RANGE(0, 1024)},
    {"cpu-isa", FLAG_TEXT, "auto", .help = "auto, avx512, avx2, i8mm, neon or plain",
     .choices = "auto|avx512|avx2|i8mm|neon|plain"},
    {"max-model-len", FLAG_INT, .help = "tokens of prompt and output; auto is the longest that fits",
     .choices = "auto", RANGE(2, MOST_TOKENS)},
    {"gpu-memory-utilization", FLAG_REAL, "0.92", .help = "share of the GPU's memory",
     .alias = "-device-memory-utilization", RANGE(0.001, 1)},
    {"kv-cache-memory-bytes", FLAG_INT, .help = "size of the cache, such as 4G", RANGE(1, 0x1p48)},
    {"kv-cache-dtype", FLAG_TEXT, "auto", .help = "auto (16 bits), int8_per_token_head or fp8",
     .choices = "auto|bfloat16|float16|fp8|fp8_e4m3|int8_per_token_head"},
    {"cpu-offload-gb", FLAG_REAL, "0", .help = "GiB of routed experts in host memory, for each GPU; or auto",
     .choices = "auto", RANGE(0, 1 << 20)},
    {"offloaded-expert-pool-bytes", FLAG_INT, .help = "their room on the GPU (what the cache leaves)",
     RANGE(1, 0x1p48), .only_whole = true},
    {"quantize-activations", FLAG_TEXT, "auto",
     .help = "8 or 16 bits in prefill; auto follows the checkpoint", .choices = "auto|8|16"},
    {"max-num-seqs", FLAG_INT, .help = "sequences at once (GPU up to 256, CPU 16)", RANGE(1, MOST_SEQUENCES)},
    {"max-num-batched-tokens", FLAG_INT, .help = "tokens in a step (GPU up to 8192, CPU 512)",
     RANGE(1, 1 << 20)},
    {"long-prefill-token-threshold", FLAG_INT, "0", .help = "one prompt's tokens in a step; 0 is no cap",
     RANGE(0, MOST_TOKENS)},
    {0},
};

static const Flag SPECULATION_FLAGS[] = {
    {"speculative-config", FLAG_JSON, .help = "method, num_speculative_tokens, model and more",
     .alias = "sc"},
    {"spec-method", FLAG_TEXT, .help = "auto (the default), mtp (GLM, Qwen3.5), ngram (any model) or none"},
    {"spec-tokens", FLAG_INT, .help = "a fixed number of drafts in a step"},
    {"spec-model", FLAG_TEXT, .help = "another checkpoint to take the MTP layer from"},
    {0},
};

static const Flag PARALLEL_FLAGS[] = {
    {"tensor-parallel-size", FLAG_INT, "1", .help = "ranks that share the model, on all machines",
     .alias = "tp", RANGE(1, MAX_RANKS)},
    {"enable-expert-parallel", FLAG_BOOL, .help = "deal out whole experts, instead of cutting each",
     .alias = "ep"},
    {"decode-context-parallel-size", FLAG_INT, "1",
     .help = "1, or all ranks: each then keeps only its share of a latent cache", .alias = "dcp",
     RANGE(1, MAX_RANKS)},
    {"nnodes", FLAG_INT, "1", .help = "machines", .alias = "n", RANGE(1, MAX_RANKS)},
    {"node-rank", FLAG_INT, "0", .help = "this machine's number; machine 0 serves", .alias = "r",
     RANGE(0, MAX_RANKS - 1)},
    {"master-addr", FLAG_TEXT, "127.0.0.1", .help = "where machine 0 waits for the others"},
    {"master-port", FLAG_INT, "29501", .help = "its port for that", RANGE(1, 65535)},
    {"headless", FLAG_BOOL, .help = "no HTTP server; implied on every machine but 0"},
    {"distributed-timeout-seconds", FLAG_INT, .help = "for a rank to join (600) or finish a step (300)",
     RANGE(1, 86400)},
    {"disable-custom-all-reduce", FLAG_BOOL, .help = "leave every reduction between GPUs to NCCL"},
    {"all-reduce-memory", FLAG_TEXT, "auto",
     .help = "peer or host: reduce few tokens there, even if NCCL is faster", .choices = "auto|peer|host"},
    {"enable-dbo", FLAG_BOOL,
     .help = "on GPUs, reduce half of a prompt's chunk while the other half computes; by default if the link "
             "is slow"},
    {"dbo-prefill-token-threshold", FLAG_INT, "2048", .help = "the fewest tokens of a step for that",
     RANGE(0, INT32_MAX)},
    {"imitate-ranks", FLAG_TEXT,
     .help = "for benchmarks: one GPU reduces with itself, as one of so many ranks", .choices = "2|4|8",
     .only_whole = true},
    {0},
};

static const Flag GPU_FLAGS[] = {
    {"kernel", FLAG_TEXT, "auto", .help = "auto, mma (every GPU) or wgmma (Hopper)",
     .choices = "auto|mma|wgmma"},
    {"batch-invariant", FLAG_BOOL, .help = "the same bits whatever the batch; slower on a GPU"},
    {"imitate-shared-memory", FLAG_INT,
     .help = "for benchmarks: run as a GPU with this much shared memory an SM and no wgmma, such as 100K",
     RANGE(100 << 10, 228 << 10)},
    {0},
};

static const Flag KERNEL_BENCH_FLAGS[] = {
    {"csv", FLAG_TEXT, .help = "write the times to this file instead of the terminal"},
    {"only", FLAG_TEXT, .help = "a regular expression over \"shape,M,format\""},
    {"sweep", FLAG_BOOL, .help = "also time the kernels that were not chosen"},
    {0},
};

static const Flag NETWORK_FLAGS[] = {
    {"host", FLAG_TEXT, "127.0.0.1", .help = "address to listen on"},
    {"port", FLAG_INT, "8000", .help = "0 takes any free one", RANGE(0, 65535)},
    {"uds", FLAG_TEXT, .help = "a Unix socket to listen on instead"},
    {"root-path", FLAG_TEXT, .help = "a prefix that a proxy leaves on paths"},
    {"api-key", FLAG_TEXTS, .help = "keys that clients must send; or set VLLM_API_KEY", .protects = true},
    {"ssl-certfile", FLAG_TEXT, .help = "serve HTTPS with this certificate chain", .protects = true},
    {"ssl-keyfile", FLAG_TEXT, .help = "its private key"},
    {"ssl-keyfile-password", FLAG_TEXT, .help = "if that is encrypted"},
    {"ssl-ca-certs", FLAG_TEXT, .help = "the authorities of clients' certificates"},
    {"ssl-cert-reqs", FLAG_INT, "0", .help = "those are ignored (0), optional (1) or required (2)",
     RANGE(0, 2), .protects = true},
    {"ssl-ciphers", FLAG_TEXT, .help = "those of TLS 1.2, as OpenSSL lists them"},
    {"allowed-origins", FLAG_TEXTS, .help = "sites whose pages may call; words or one JSON list"},
    {"allowed-methods", FLAG_TEXTS, "*", .help = "for CORS, likewise"},
    {"allowed-headers", FLAG_TEXTS, "*", .help = "likewise"},
    {"allow-credentials", FLAG_BOOL, .help = "let browsers send cookies across origins"},
    {0},
};

static const Flag SERVE_FLAGS[] = {
    {"dry-run", FLAG_INT, .help = "only log the memory plan: for this GPU, --gpu, or a size such as 80G",
     RANGE(1 << 30, 0x1p48), .may_be_bare = true},
    {"gpu", FLAG_TEXT, .help = "plan for this card, such as \"RTX PRO 6000\" (inspect, --dry-run)"},
    {"served-model-name", FLAG_TEXTS, .help = "names for requests; replies use the first"},
    {"tokenizer", FLAG_TEXT, .help = "a folder or id to take the tokenizer and template from"},
    {"tokenizer-revision", FLAG_TEXT, .help = NULL},
    {"skip-tokenizer-init", FLAG_BOOL, .help = "serve token ids only"},
    {"chat-template", FLAG_TEXT, .help = "a file, or the template itself"},
    {"chat-template-content-format", FLAG_TEXT, "auto", .help = "auto, string or openai",
     .choices = "auto|string|openai"},
    {"trust-request-chat-template", FLAG_BOOL, .help = "let a request bring its own template"},
    {"default-chat-template-kwargs", FLAG_JSON, .help = "JSON; a request's own keys win"},
    {"enable-auto-tool-choice", FLAG_BOOL, .help = "let the model decide when to call tools"},
    {"tool-call-parser", FLAG_TEXT,
     .help = "auto, glm47, glm45, hermes, qwen3_coder, llama3_json, cohere_command3 or cohere_command4"},
    {"structured-outputs-config", FLAG_JSON,
     .help = "for grammars: disable_any_whitespace, enable_in_reasoning, compile_seconds"},
    {"reasoning-parser", FLAG_TEXT, .help = "auto, glm45, qwen3, deepseek_r1 or cohere_command3"},
    {"exclude-tools-when-tool-choice-none", FLAG_BOOL, .help = "keep them out of the prompt"},
    {"generation-config", FLAG_TEXT, "auto", .help = "sampling defaults: auto, vllm (none) or a folder"},
    {"override-generation-config", FLAG_JSON, .help = "JSON laid over those defaults"},
    {"max-logprobs", FLAG_INT, "20", .help = "alternatives for a token", RANGE(0, 1024)},
    {"enable-prefix-caching", FLAG_BOOL, "true", .help = "do not reuse earlier prompts"},
    {"scheduling-policy", FLAG_TEXT, "fcfs", .help = "fcfs or priority", .choices = "fcfs|priority"},
    {"max-num-queued-reqs", FLAG_INT, "16384", .help = "unfinished sequences at which requests get a 503",
     RANGE(1, 1e9)},
    {"max-num-queued-tokens", FLAG_INT, "64M", .help = "the same for prompt tokens that wait",
     RANGE(1, 1e12)},
    {"shutdown-timeout", FLAG_INT, "25", .help = "seconds that SIGTERM leaves to open requests",
     RANGE(0, 86400)},
    {"stream-interval", FLAG_INT, "1", .help = "tokens in a streamed chunk", RANGE(1, MOST_TOKENS)},
    {"sse-keep-alive-interval", FLAG_INT, "10",
     .help = "seconds of silence before a stream's ping; 0 is never", RANGE(0, 86400)},
    {"enable-force-include-usage", FLAG_BOOL, .help = "end every stream with usage"},
    {"enable-tokenizer-info-endpoint", FLAG_BOOL, .help = "serve /tokenizer_info"},
    {"enable-request-id-headers", FLAG_BOOL, .help = "send X-Request-Id"},
    {"disable-uvicorn-access-log", FLAG_BOOL, .help = "do not log requests"},
    {"disable-access-log-for-endpoints", FLAG_TEXT,
     .help = "or not those to these paths, such as /health,/ping"},
    {"disable-log-stats", FLAG_BOOL, .help = "do not log the load every ten seconds"},
    {"enable-log-requests", FLAG_BOOL, .help = "log each request's settings, and at DEBUG its prompt"},
    {"enable-log-outputs", FLAG_BOOL, .help = "with that, log the text of replies"},
    {"enable-log-deltas", FLAG_BOOL, "true", .help = "and of each chunk of a stream"},
    {"max-log-len", FLAG_INT, .help = "the most characters or token ids of each such text", RANGE(0, 1e12)},
    {0},
};

static const Flag TIER_FLAGS[] = {
    {"kv-offloading-size", FLAG_REAL,
     .help = "GiB of host memory, for all ranks (a quarter with a GPU); 0 is none", RANGE(0, 1 << 20)},
    {"kv-cache-dir", FLAG_TEXT, .help = "a folder on a local disk, where prefixes outlast the server",
     .only_whole = true},
    {"kv-cache-dir-size", FLAG_INT, "64G", .help = "the most that this folder may take", RANGE(1, 0x1p48),
     .only_whole = true},
    {0},
};

static const Flag LOG_FLAGS[] = {
    {"log-level", FLAG_TEXT, "INFO", .help = "the least that is logged: DEBUG, INFO, WARNING or ERROR",
     .choices = "NOTSET|DEBUG|INFO|WARNING|ERROR|CRITICAL|debug|info|warning|error|critical"},
    {"logging-config", FLAG_JSON, .help = NULL},
    {0},
};

static const Flag BENCH_FLAGS[] = {
    {"input-len", FLAG_INTS, "512", .help = "prompt tokens", RANGE(1, MOST_TOKENS)},
    {"output-len", FLAG_INTS, "128", .help = "sampled tokens", RANGE(1, MOST_TOKENS)},
    {"streams", FLAG_INTS, "1", .help = "sequences at once", RANGE(1, MOST_SEQUENCES)},
    {0},
};

static const Flag SUITE_FLAGS[] = {
    {"decode", FLAG_TEXTS, .help = "STREAMSxCONTEXT, such as 1,8x1K,32K"},
    {"step", FLAG_TEXTS, .help = "the same, for a step with drafts"},
    {"prefill", FLAG_TEXTS, .help = "TOKENS, such as 512,8K"},
    {"turn", FLAG_TEXTS, .help = "NEWxCACHED, such as 200x100K"},
    {"agents", FLAG_TEXTS, .help = "AGENTSxTURNSxCONTEXT, such as 8x6x24K"},
    {"only", FLAG_TEXT, .help = "a regular expression over workloads' names"},
    {"output-len", FLAG_INT, "128", .help = "timed tokens of --decode and --step", RANGE(1, MOST_TOKENS)},
    {"max-model-len", FLAG_INT, .help = "leave out longer work (the server's own)", RANGE(2, MOST_TOKENS)},
    {"csv", FLAG_TEXT, .help = "also write the rows to this file"},
    {0},
};

static const Flag CLIENT_FLAGS[] = {
    {"base-url", FLAG_TEXT, "http://127.0.0.1:8000", .help = "the server"},
    {"model", FLAG_TEXT, .help = "its name for the model (the first that it lists)"},
    {"api-key", FLAG_TEXT, .help = "its key (OPENAI_API_KEY)"},
    {"rounds", FLAG_INT, "3", .help = "requests for each stream", RANGE(1, 10000)},
    {"vocab-size", FLAG_INT, "10000", .help = "prompts use the ids below this", RANGE(2, MOST_TOKENS)},
    {0},
};

static const Flag PREFIX_FLAGS[] = {
    {"prefix-len", FLAG_INT, "0", .help = "shared tokens before every prompt", RANGE(0, MOST_TOKENS)},
    {"prefix-seed", FLAG_INT, .help = "the same prefix in every run", RANGE(0, INT32_MAX)},
    {0},
};

static const Flag REPORT_FLAGS[] = {
    {"json", FLAG_TEXT, .help = "also write the figures to this file"},
    {"baseline", FLAG_TEXT, .help = "fail if slower than in this file, which --json wrote"},
    {"tolerance", FLAG_REAL, "0.05", .help = "the share of a baseline's speed that may be lost", RANGE(0, 1)},
    {0},
};

static const Flag ENGINE_BENCH_FLAGS[] = {
    {"breakdown", FLAG_BOOL, .help = "also give the time of each operation on a GPU"},
    {"expert-misses", FLAG_INTS, .help = "percentages of offloaded experts that are forced to miss",
     RANGE(0, 100), .only_whole = true},
    {0},
};

static const Flag INSPECT_FLAGS[] = {
    {"gpu-memory", FLAG_INT, .help = "plan for idle GPUs of this size, such as 96G", RANGE(1 << 30, 0x1p48)},
    {"gpu-bandwidth", FLAG_INT, .help = "their bytes a second, such as 1792g", RANGE(1e9, 1e15)},
    {"json", FLAG_BOOL, .help = "print JSON"},
    {0},
};

static const Flag CHAT_FLAGS[] = {
    {"system-prompt", FLAG_TEXT, .help = "comes before the conversation"},
    {"max-tokens", FLAG_INT, .help = "of a reply", RANGE(1, MOST_TOKENS)},
    {"temperature", FLAG_REAL, .help = "0 is greedy; the default is the server's", RANGE(0, 2)},
    {"think", FLAG_BOOL, .help = "whether the model thinks first; the default is the template's"},
    {0},
};

static const Flag PERPLEXITY_FLAGS[] = {
    {"text", FLAG_TEXT, .help = "the UTF-8 file to score, or - for standard input"},
    {"context-len", FLAG_INT, "2048", "tokens of a piece; each is scored on its own", RANGE(2, MOST_TOKENS)},
    {"max-tokens", FLAG_INT, .help = "score only the text's first so many", RANGE(2, MOST_TOKENS)},
    {"reference", FLAG_TEXT, .help = "a model or URL to compare with"},
    {"reference-model-name", FLAG_TEXT, .help = "which of that URL's models (its first)"},
    {"reference-api-key", FLAG_TEXT, .help = "that URL's key"},
    {"json", FLAG_BOOL, .help = "print JSON"},
    {0},
};

static const Flag TARGET_FLAGS[] = {
    {"model-name", FLAG_TEXT, .help = "which of a URL's models (its first)"},
    {0},
};

const FlagGroup FLAG_GROUPS[] = {
    {"Cases (each takes a list; every combination runs)", FLAG_WORKS, COMMAND_BENCH | COMMAND_BENCH_SERVE,
     BENCH_FLAGS},
    {"Workloads (every combination of a flag's lists runs)", FLAG_WORKS, COMMAND_BENCH_SUITE, SUITE_FLAGS},
    {"Requests", FLAG_WORKS, COMMAND_BENCH_CLIENTS, CLIENT_FLAGS},
    {"Prefix", FLAG_WORKS, COMMAND_BENCH_SERVE, PREFIX_FLAGS},
    {"Results", FLAG_WORKS, COMMAND_BENCH | COMMAND_BENCH_CLIENTS, REPORT_FLAGS},
    {"Operations", FLAG_WORKS, COMMAND_BENCH, ENGINE_BENCH_FLAGS},
    {"Inspection", FLAG_WORKS, COMMAND_INSPECT, INSPECT_FLAGS},
    {"Chat", FLAG_WORKS, COMMAND_CHAT, CHAT_FLAGS},
    {"Perplexity", FLAG_WORKS, COMMAND_PERPLEXITY, PERPLEXITY_FLAGS},
    {"A running server", FLAG_WORKS, COMMAND_TARGETS, TARGET_FLAGS},
    {"Model", FLAG_WORKS, COMMAND_SERVE | COMMAND_BENCH, MODEL_FLAGS},
    {"Device and memory", FLAG_WORKS, COMMAND_SERVE | COMMAND_BENCH, DEVICE_FLAGS},
    {"Several ranks", FLAG_WORKS, COMMAND_SERVE | COMMAND_BENCH, PARALLEL_FLAGS},
    {"Speculative decoding", FLAG_WORKS, COMMAND_SERVE | COMMAND_BENCH, SPECULATION_FLAGS},
    {"Cases", FLAG_WORKS, COMMAND_BENCH_KERNELS, KERNEL_BENCH_FLAGS},
    {"GPU", FLAG_WORKS, COMMAND_SERVE | COMMAND_BENCH | COMMAND_BENCH_KERNELS, GPU_FLAGS},
    {"The cache in host memory and on disk", FLAG_WORKS, COMMAND_SERVE, TIER_FLAGS},
    {"Network", FLAG_WORKS, COMMAND_SERVE, NETWORK_FLAGS},
    {"Server", FLAG_WORKS, COMMAND_SERVE, SERVE_FLAGS},
    {"Log", FLAG_WORKS, COMMAND_SERVE | COMMAND_BENCH, LOG_FLAGS},
    {NULL, FLAG_NO_EFFECT, COMMAND_SERVE | COMMAND_BENCH, NO_EFFECT_FLAGS},
    {NULL, FLAG_MISSING, COMMAND_SERVE | COMMAND_BENCH, MISSING_FLAGS},
    {0},
};
