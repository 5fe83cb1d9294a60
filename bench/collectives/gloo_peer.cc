// Times Gloo's collectives. Start it once for each rank, with an empty folder to meet in.
//
//   gloo_peer --rank=R --ranks=N --folder=DIR --host=IP [--bind] [--bcube] [--segment=BYTES]
//   CASE...

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <vector>

#include "rank_program.h"

namespace muster::bench {
namespace {

using Reduction = void (*)(void*, const void*, const void*, std::size_t);

// Gloo throws when a call fails, which ends the program.
class GlooGroup final : public cli::BenchGroup {
 public:
  GlooGroup(std::shared_ptr<gloo::Context> context, const Arguments& arguments)
      : context_(std::move(context)),
        bcube_(arguments.Has("--bcube")),
        segment_(arguments.Has("--segment") ? arguments.Number("--segment") : 0) {}

  bool Max(double& value) override {
    gloo::AllreduceOptions options(context_);
    options.setOutput(&value, 1);
    options.setReduceFunction(static_cast<Reduction>(gloo::max<double>));
    gloo::allreduce(options);
    return true;
  }

  bool Sum(Floats data) override {
    gloo::AllreduceOptions options(context_);
    options.setOutput(data.data(), data.size());
    options.setReduceFunction(static_cast<Reduction>(gloo::sum<float>));
    if (bcube_) options.setAlgorithm(gloo::AllreduceOptions::Algorithm::BCUBE);
    if (segment_ != 0) options.setMaxSegmentSize(segment_);
    gloo::allreduce(options);
    return true;
  }

  bool Broadcast(Floats data, int root) override {
    gloo::BroadcastOptions options(context_);
    options.setOutput(data.data(), data.size());
    options.setRoot(root);
    gloo::broadcast(options);
    return true;
  }

  bool Allgather(Floats input, Floats output) override {
    gloo::AllgatherOptions options(context_);
    options.setInput(input.data(), input.size());
    options.setOutput(output.data(), output.size());
    gloo::allgather(options);
    return true;
  }

  // Gloo has this only in place, as an object that is made once for a buffer.
  bool ReduceScatter(Floats input, Floats output) override {
    if (input.data() != scattered_.data() || input.size() != scattered_.size()) {
      scattered_ = input;
      scatter_ = std::make_unique<gloo::ReduceScatterHalvingDoubling<float>>(
          context_, std::vector{input.data()}, static_cast<int>(input.size()),
          std::vector(context_->size, static_cast<int>(output.size())));
    }
    scatter_->run();
    std::ranges::copy(input.first(output.size()), output.begin());
    return true;
  }

  bool AllToAll(Floats input, Floats output) override {
    gloo::AlltoallOptions options(context_);
    options.setInput(input.data(), input.size());
    options.setOutput(output.data(), output.size());
    gloo::alltoall(options);
    return true;
  }

 private:
  std::shared_ptr<gloo::Context> context_;
  bool bcube_;
  int segment_;
  Floats scattered_;
  std::unique_ptr<gloo::Algorithm> scatter_;
};

void Run(const Arguments& arguments) {
  const int rank = arguments.Number("--rank");
  const int ranks = arguments.Number("--ranks");
  // A choice, because Gloo's I/O thread then shares the caller's processor.
  if (arguments.Has("--bind")) cli::BindToProcessor(rank, ranks);
  auto device = gloo::transport::tcp::CreateDevice(arguments.Text("--host").c_str());
  gloo::rendezvous::FileStore store(arguments.Text("--folder"));
  auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
  context->setTimeout(std::chrono::minutes(2));
  context->connectFullMesh(store, device);
  GlooGroup group(context, arguments);
  TimeCases(group, arguments, rank, ranks);

  // A rank that closed its links now would fail a peer's last call.
  std::vector<std::string> keys;
  keys.reserve(ranks);
  for (int peer = 0; peer < ranks; ++peer) keys.push_back("done" + std::to_string(peer));
  store.set(keys[rank], {'.'});
  store.wait(keys);
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) { muster::bench::Run({argc, argv}); }
