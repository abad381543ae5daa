/* An Aho-Corasick automaton. Its state is the longest end of the stream that starts some stop string, which
 * is exactly what has to be held back. */
#include "text/stop_matcher.h"

#include "base/memory.h"
#include "text/trie.h"

typedef struct {
    int32_t depth;    /* the size of the node's prefix */
    int32_t fallback; /* the node of its longest proper suffix */
    int32_t match;    /* the node of the longest stop string that ends it, or 0 */
} Link;

struct StopMatcher {
    Trie trie;
    Link *links; /* one for each node */
    bool include_stop;
    int32_t state;
    Buffer pending; /* held back from `shown` on */
    size_t shown;
};

static int32_t advance(const StopMatcher *matcher, int32_t node, uint8_t byte) {
    int32_t next;
    while (!(next = trie_step(&matcher->trie, node, byte)) && node) node = matcher->links[node].fallback;
    return next;
}

/* Breadth first, since a node's links need those of every shorter prefix. */
static void link_nodes(StopMatcher *matcher) {
    const TrieNode *nodes = matcher->trie.nodes;
    int32_t *queue = xcalloc(matcher->trie.count, sizeof *queue);
    for (size_t head = 0, tail = 1; head < tail; head++) {
        int32_t parent = queue[head];
        Link above = matcher->links[parent];
        for (int32_t node = nodes[parent].child; node; node = nodes[node].sibling) {
            int32_t fallback = parent ? advance(matcher, above.fallback, nodes[node].byte) : 0;
            int32_t match = nodes[node].value != TRIE_NO_VALUE ? node : matcher->links[fallback].match;
            matcher->links[node] = (Link){above.depth + 1, fallback, match};
            queue[tail++] = node;
        }
    }
    free(queue);
}

StopMatcher *stop_matcher_open(const StopMatcherOptions *options) {
    StopMatcher *matcher = xcalloc(1, sizeof *matcher);
    matcher->include_stop = options->include_stop;
    for (size_t i = 0; i < options->count; i++)
        trie_add(&matcher->trie, options->strings[i], options->sizes[i], (int32_t)i);
    matcher->links = xcalloc(MAX(matcher->trie.count, 1), sizeof(Link));
    if (matcher->trie.count) link_nodes(matcher);
    return matcher;
}

void stop_matcher_close(StopMatcher *matcher) {
    if (!matcher) return;
    free(matcher->trie.nodes);
    free(matcher->links);
    buffer_free(&matcher->pending);
    free(matcher);
}

/* Shows all that is pending but its last `kept` bytes. */
static void show(StopMatcher *matcher, size_t kept, Buffer *output) {
    Buffer *pending = &matcher->pending;
    buffer_append(output, buffer_text(pending) + matcher->shown, pending->size - kept - matcher->shown);
    matcher->shown = pending->size - kept;
    if (matcher->shown < kept) return; /* moving `kept` bytes for every push would be quadratic */
    buffer_consume(pending, matcher->shown);
    matcher->shown = 0;
}

static int feed(StopMatcher *matcher, const char *text, size_t size, bool may_stop, Buffer *output) {
    int32_t match = 0;
    size_t used = 0;
    while (used < size && !match) {
        matcher->state = advance(matcher, matcher->state, (uint8_t)text[used++]);
        if (may_stop) match = matcher->links[matcher->state].match;
    }
    buffer_append(&matcher->pending, text, used);
    show(matcher, matcher->include_stop ? 0 : matcher->links[match ? match : matcher->state].depth, output);
    if (!match) return NO_STOP;
    matcher->shown = matcher->pending.size;
    matcher->state = 0;
    return matcher->trie.nodes[match].value;
}

int stop_matcher_push(StopMatcher *matcher, const char *text, size_t size, Buffer *output) {
    return feed(matcher, text, size, true, output);
}

void stop_matcher_pass(StopMatcher *matcher, const char *text, size_t size, Buffer *output) {
    feed(matcher, text, size, false, output);
}

void stop_matcher_finish(StopMatcher *matcher, Buffer *output) {
    show(matcher, 0, output);
    matcher->state = 0;
}
