// A Reducer on Gloo's TCP transport. This is a module of its own, so it calls nothing of nibble's by name.
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <cstdio>
#include <map>

extern "C" {
#include "backend/cpu/reducer.h"
ReducerOpen gloo_shim_open;
}

namespace {

// The ranks' watch has the time limits, and can name the rank at fault.
constexpr std::chrono::hours NEVER(24 * 7);

// While connecting, every rank sets its keys in the same order, so each `set` can be one exchange.
class ExchangeStore : public gloo::rendezvous::Store {
  public:
    explicit ExchangeStore(Peers *peers) : peers_(peers) {}

    void set(const std::string &key, const std::vector<char> &data) override {
        auto keys = exchange({key.begin(), key.end()}), values = exchange(data);
        for (size_t i = 0; i < keys.size(); i++) values_[{keys[i].begin(), keys[i].end()}] = values[i];
    }

    std::vector<char> get(const std::string &key) override { return values_.at(key); }
    void wait(const std::vector<std::string> &) override {}

  private:
    std::vector<std::vector<char>> exchange(std::vector<char> own) {
        std::vector<uint32_t> sizes(peers_->place.ranks);
        uint32_t size = own.size();
        peers_->exchange(peers_, &size, sizeof size, sizes.data());
        own.resize(*std::max_element(sizes.begin(), sizes.end()));
        std::vector<char> all(own.size() * sizes.size());
        peers_->exchange(peers_, own.data(), own.size(), all.data());
        std::vector<std::vector<char>> parts;
        for (size_t i = 0; i < sizes.size(); i++)
            parts.emplace_back(all.data() + i * own.size(), all.data() + i * own.size() + sizes[i]);
        return parts;
    }

    Peers *peers_;
    std::map<std::string, std::vector<char>> values_;
};

struct GlooReducer : Reducer {
    std::shared_ptr<gloo::rendezvous::Context> context;
};

// In Gloo's ring, one rank finishes each part of the sum and the others copy it, so all get the same bits.
void sum_over_ranks(Reducer *reducer, float *values, size_t count) try {
    gloo::AllreduceOptions options(static_cast<GlooReducer *>(reducer)->context);
    options.setOutput(values, count);
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
    options.setReduceFunction(
        static_cast<void (*)(void *, const void *, const void *, size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
} catch (const std::exception &fault) {
    reducer->peers->fail(reducer->peers, (std::string("Gloo: ") + fault.what()).c_str());
}

void close_reducer(Reducer *reducer) { delete static_cast<GlooReducer *>(reducer); }

} // namespace

Reducer *gloo_shim_open(Peers *peers, Link *link, Error *error) try {
    const char *chosen = std::getenv("GLOO_SOCKET_IFNAME");
    gloo::transport::tcp::attr where;
    if (chosen && *chosen)
        where.iface = chosen;
    else
        where.hostname = peers->address;
    auto device = gloo::transport::tcp::CreateDevice(where);
    auto context = std::make_shared<gloo::rendezvous::Context>(peers->place.rank, peers->place.ranks);
    context->setTimeout(NEVER);
    ExchangeStore store(peers);
    context->connectFullMesh(store, device);
    *link = {};
    std::snprintf(link->transport, sizeof link->transport, "Gloo over TCP on %s",
                  where.iface.empty() ? peers->interface : chosen);
    return new GlooReducer{{peers, sum_over_ranks, close_reducer}, context};
} catch (const std::exception &fault) {
    std::snprintf(
        error->message, sizeof error->message,
        "Gloo cannot link the ranks: %s; check that no firewall stands between the machines, or name "
        "the interface with GLOO_SOCKET_IFNAME",
        fault.what());
    return nullptr;
}
