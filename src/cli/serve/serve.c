/* nibble serve. Whatever is cheap to check comes before the weights, which can take minutes. */
#include <pthread.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "chat/template.h"
#include "cli/commands.h"
#include "cli/runtime/open_checkpoint.h"
#include "cli/runtime/runtime.h"
#include "cli/runtime/sizing.h"
#include "cli/serve/defaults.h"
#include "cli/serve/line_check.h"
#include "cli/serve/network.h"
#include "cli/serve/parsers.h"
#include "cli/serve/tokenizer_info.h"

enum { STATS_SECONDS = 10 };

typedef struct {
    const Flags *flags;
    Listener *listener;
    Runtime runtime;
    char *tokenizer_folder; /* NULL for no tokenizer */
    Tokenizer *tokenizer;
    double tokenizer_seconds;
    ChatTemplate *chat;
    json_t *tokenizer_info;
    const char **names;
    int32_t eos[MAX_EOS_IDS + 1];
    ServerOptions server;
} Serve;

static void choose_names(Serve *serve) {
    const json_t *given = flags_json(serve->flags, "served-model-name");
    size_t count = given ? json_array_size(given) : 1;
    serve->server.model = flags_text(serve->flags, "model");
    serve->server.names = serve->names = xcalloc(count, sizeof *serve->names);
    serve->server.name_count = (int)count;
    for (size_t i = 0; i < count; i++)
        serve->names[i] = given ? json_string_value(json_array_get(given, i)) : serve->server.model;
}

static bool find_tokenizer(Serve *serve, Error *error) {
    const Flags *flags = serve->flags;
    if (flags_bool(flags, "skip-tokenizer-init")) return true;
    bool elsewhere = flags_given(flags, "tokenizer"), pinned = flags_given(flags, "tokenizer-revision");
    if (elsewhere || pinned) {
        const char *model = flags_text(flags, elsewhere ? "tokenizer" : "model");
        HubOptions hub = hub_options_for(flags, model, flags_text(flags, "tokenizer-revision"));
        hub.skip_weights = true;
        serve->tokenizer_folder = hub_resolve(&hub, error);
        return serve->tokenizer_folder || error_wrap(error, "--tokenizer");
    }
    char *path = xasprintf("%s/tokenizer.json", serve->runtime.folder);
    bool found = lstat(path, &(struct stat){0}) == 0; /* a broken link is reported when it is read */
    free(path);
    if (found) serve->tokenizer_folder = xstrdup(serve->runtime.folder);
    return found || serve->runtime.dummy ||
           error_set(
               error,
               "%s has no tokenizer.json; name a folder or id that has one with --tokenizer, or serve token "
               "ids with --skip-tokenizer-init",
               serve->runtime.folder);
}

static bool open_template(Serve *serve, Error *error) {
    const Flags *flags = serve->flags;
    if (!serve->tokenizer_folder) {
        log_info("No tokenizer: prompts must be token ids");
        return !flags_given(flags, "chat-template") ||
               error_set(error, "--chat-template needs a tokenizer; name one with --tokenizer");
    }
    ChatTemplateOptions options = {
        .folder = serve->tokenizer_folder,
        .override = flags_text(flags, "chat-template"),
        .content_format = flags_is(flags, "chat-template-content-format", "string")   ? CONTENT_FORMAT_STRING
                          : flags_is(flags, "chat-template-content-format", "openai") ? CONTENT_FORMAT_OPENAI
                                                                                      : CONTENT_FORMAT_AUTO,
        .default_kwargs = flags_json(flags, "default-chat-template-kwargs"),
    };
    serve->chat = chat_template_open(&options, error);
    if (!serve->chat) return false;
    const char *origin = chat_template_origin(serve->chat);
    log_info("Chat template: %s",
             origin ? origin : "none, so only completions will work; see --chat-template");
    return true;
}

/* Ends the process on failure: the main thread cannot hear of it until the weights are in. */
static void *load_tokenizer(void *context) {
    Serve *serve = context;
    double start = clock_seconds();
    Error error;
    serve->tokenizer = tokenizer_open(serve->tokenizer_folder, &error);
    if (!serve->tokenizer) {
        log_error("%s", error.message);
        _exit(EXIT_FAILURE);
    }
    serve->tokenizer_seconds = clock_seconds() - start;
    return NULL;
}

static bool load(Serve *serve, Error *error) {
    LoadOptions options = {.max_top = (int)flags_int(serve->flags, "max-logprobs"),
                           .no_prefix_cache = !flags_bool(serve->flags, "enable-prefix-caching"),
                           .by_priority = flags_is(serve->flags, "scheduling-policy", "priority")};
    serve->server.by_priority = options.by_priority;
    serve->server.no_prefix_cache = options.no_prefix_cache;
    serve->server.cache_type = sizing_cache_type(serve->flags);
    if (!serve->tokenizer_folder) return runtime_load(&serve->runtime, &options, error);

    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, load_tokenizer, serve) == 0);
    bool ok = runtime_load(&serve->runtime, &options, error);
    pthread_join(thread, NULL);
    if (!ok) return false;
    runtime_lap(&serve->runtime, "waiting for the tokenizer");

    int size = tokenizer_size(serve->tokenizer), vocab = model_program(serve->runtime.model)->vocab;
    log_info("Tokenizer: %d tokens, read in %.2f s beside the weights", size, serve->tokenizer_seconds);
    if (size > vocab)
        log_warning("The model has only %d tokens: prompts with higher ids will be refused", vocab);
    return true;
}

/* The tokenizer's own end token first, as in vLLM, then the checkpoint's others. */
static int choose_eos(Serve *serve, int vocab) {
    const ModelInfo *info = model_info(serve->runtime.model);
    int32_t primary = serve->tokenizer ? tokenizer_named_id(serve->tokenizer, "eos_token") : NO_TOKEN;
    int count = 0;
    if (primary != NO_TOKEN && primary < vocab) serve->eos[count++] = primary;
    for (int i = 0; i < info->eos_count; i++)
        if (info->eos_ids[i] != primary) serve->eos[count++] = info->eos_ids[i];
    return count;
}

static bool describe_tokenizer(Serve *serve, Error *error) {
    if (!serve->tokenizer || !flags_bool(serve->flags, "enable-tokenizer-info-endpoint")) return true;
    serve->server.tokenizer_info = serve->tokenizer_info = tokenizer_info_read(
        serve->tokenizer, serve->tokenizer_folder, flags_text(serve->flags, "chat-template"), error);
    return serve->tokenizer_info != NULL;
}

static void log_example(const Serve *serve) {
    if (flags_given(serve->flags, "uds")) return;
    log_info("Watch it and chat at %s/", serve->listener->url);
    const char *route = "completions", *input = "\"prompt\": [1, 2, 3]";
    if (serve->tokenizer) input = "\"prompt\": \"San Francisco is a\"";
    if (serve->chat && chat_template_origin(serve->chat)) {
        route = "chat/completions";
        input = "\"messages\": [{\"role\": \"user\", \"content\": \"Why is the sky blue?\"}]";
    }
    log_info("Try: curl %s/v1/%s -H 'Content-Type: application/json'%s -d '{%s, \"max_tokens\": 64}'",
             serve->listener->url, route,
             serve->server.access.keys ? " -H \"Authorization: Bearer $KEY\"" : "", input);
}

/* Several ranks watch their own steps. A CPU does not hang, and its steps may take any time. */
static int choose_step_seconds(const Serve *serve) {
    if (serve->runtime.ranks) return 0;
    int given = (int)flags_int(serve->flags, "distributed-timeout-seconds");
    return given ? given : serve->runtime.device.gpu ? STEP_SECONDS : 0;
}

static RequestLogOptions choose_request_log(const Flags *flags) {
    RequestLogOptions log = {.requests = flags_bool(flags, "enable-log-requests"),
                             .outputs = flags_bool(flags, "enable-log-outputs"),
                             .max_length = flags_given(flags, "max-log-len") ? flags_int(flags, "max-log-len")
                                                                             : INT64_MAX};
    log.deltas = log.outputs && flags_bool(flags, "enable-log-deltas");
    if (log.requests && !log_shows(LOG_LEVEL_INFO))
        log_warning("--enable-log-requests logs nothing at this --log-level");
    else if (log.requests && !log_shows(LOG_LEVEL_DEBUG))
        log_info("Requests are logged without their prompts; --log-level DEBUG adds those");
    return log;
}

static Deployment describe_deployment(const Runtime *runtime) {
    const ModelInfo *info = model_info(runtime->model);
    return (Deployment){.family = info->family,
                        .formats = info->formats,
                        .device = runtime->device.backend->device,
                        .ranks = runtime->place.ranks,
                        .weight_bytes = runtime->plan.weight_bytes + runtime->plan.offload.pool_bytes,
                        .scratch_bytes = runtime->plan.scratch_bytes + runtime->plan.offload.staging_bytes,
                        .gpu_bytes = runtime->device.gpu ? runtime->device.card.total_bytes : 0,
                        .cache_tokens = engine_capacity(&runtime->plan, model_program(runtime->model)).tokens,
                        .drafts_by_mtp = runtime->speculation.mtp};
}

static bool run_server(Serve *serve, Error *error) {
    const Flags *flags = serve->flags;
    ServerOptions *server = &serve->server;
    server->engine = serve->runtime.engine;
    server->vocab = model_program(serve->runtime.model)->vocab;
    server->max_len = serve->runtime.plan.limits.max_len;
    server->max_logprobs = serve->runtime.plan.limits.max_top;
    server->page_tokens = serve->runtime.plan.page_tokens;
    server->page_count = serve->runtime.plan.page_count;
    server->stats_seconds = flags_bool(flags, "disable-log-stats") ? 0 : STATS_SECONDS;
    server->drafts = serve->runtime.plan.limits.drafts;
    server->varies_depth = serve->runtime.plan.limits.varies_depth;
    server->tokenizer = serve->tokenizer;
    server->chat_template = serve->chat;
    server->exclude_tools_when_none = flags_bool(flags, "exclude-tools-when-tool-choice-none");
    server->trust_request_template = flags_bool(flags, "trust-request-chat-template");
    server->eos_tokens = serve->eos;
    server->eos_count = choose_eos(serve, server->vocab);
    server->stream_interval = (int)flags_int(flags, "stream-interval");
    server->max_sequences = flags_int(flags, "max-num-queued-reqs");
    server->max_queued_tokens = flags_int(flags, "max-num-queued-tokens");
    server->grace_seconds = (double)flags_int(flags, "shutdown-timeout");
    server->step_seconds = choose_step_seconds(serve);
    server->force_include_usage = flags_bool(flags, "enable-force-include-usage");
    server->request_id_headers = flags_bool(flags, "enable-request-id-headers");
    server->no_access_log = flags_bool(flags, "disable-uvicorn-access-log");
    server->unlogged_paths = flags_text(flags, "disable-access-log-for-endpoints");
    server->deployment = describe_deployment(&serve->runtime);
    server->log = choose_request_log(flags);
    server->keep_alive_seconds = (int)flags_int(flags, "sse-keep-alive-interval");
    if (serve->runtime.ranks) server->alarm_fd = ranks_alarm(serve->runtime.ranks, &server->alarm);
    runtime_log_laps(&serve->runtime);
    log_example(serve);
    return server_run(serve->listener, server, error);
}

bool serve_run(const Flags *flags, Error *error) {
    Serve serve = {.flags = flags};
    serve.listener = network_open(flags, &serve.server.access, error);
    if (!serve.listener) return false;

    choose_names(&serve);
    bool ok = serve_read_structured_config(flags, &serve.server, error) &&
              runtime_open(&serve.runtime, flags, error) &&
              defaults_choose(&serve.server, flags, &model_info(serve.runtime.model)->defaults, error) &&
              find_tokenizer(&serve, error) && open_template(&serve, error) &&
              parsers_choose(&serve.server, flags, serve.chat, error);
    if (ok) runtime_lap(&serve.runtime, "template");
    ok = ok && load(&serve, error) && describe_tokenizer(&serve, error) && run_server(&serve, error);

    network_close(serve.listener, &serve.server.access);
    json_decref(serve.tokenizer_info);
    runtime_close(&serve.runtime, ok ? NULL : error);
    chat_template_close(serve.chat);
    tokenizer_close(serve.tokenizer);
    free(serve.tokenizer_folder);
    free((void *)serve.names);
    return ok;
}
