#include "trial.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "muster/shared_array.h"
#include "oracle.h"

namespace muster::test {
namespace {

using Counts = std::vector<std::size_t>;

std::size_t SumBefore(const Counts& counts, std::size_t end) {
  return std::accumulate(counts.begin(), counts.begin() + static_cast<std::ptrdiff_t>(end), 0UL);
}

Values Joined(const std::vector<Values>& parts) {
  std::size_t count = 0;
  for (const Values& part : parts) count += part.size();
  Values whole(parts[0].type(), count);
  count = 0;
  for (const Values& part : parts) {
    for (std::size_t i = 0; i < part.size(); ++i) whole.set_bits(count++, part.bits(i));
  }
  return whole;
}

// Each method is one rank's call, and its check. They run at once, and only read the members.
class CallChecker {
 public:
  CallChecker(const Trial& trial, int ranks)
      : trial_(trial), ranks_(ranks), root_(trial.root % ranks), each_(trial.count / ranks_) {
    const bool any_bits = trial.order == ReduceOrder::kFixed || !IsFloat(trial.type);
    inputs_ = (any_bits ? DrawInputs : DrawExactInputs)(ranks, trial.type, trial.count, trial.seed);
    if (trial.operation == Operation::kAllreduce || trial.operation == Operation::kReduce ||
        trial.operation == Operation::kReduceScatter) {
      reduced_ = Reduced(inputs_, trial.op);
    }
    std::mt19937_64 random(trial.seed);
    counts_.assign(ranks_, Counts(ranks_));
    for (Counts& row : counts_) {
      for (std::size_t& count : row) count = random() % 4 == 0 ? 0 : random() % (each_ + 1);
    }
  }

  absl::Status Play(Communicator& comm) const {
    switch (trial_.operation) {
      case Operation::kAllreduce:
      case Operation::kReduce:
      case Operation::kBroadcast:
        return InPlace(comm);
      case Operation::kReduceScatter:
      case Operation::kScatter:
        return ToParts(comm);
      case Operation::kAllgather:
      case Operation::kVariableAllgather:
      case Operation::kGather:
        return FromParts(comm);
      case Operation::kAllgatherBytes:
        return AllgatherBytes(comm);
      case Operation::kAllToAll:
      case Operation::kVariableAllToAll:
        return AllToAll(comm);
      case Operation::kSend:
        return Shift(comm);
      case Operation::kSplit:
        return comm.Split(comm.rank() % (root_ + 1)).status();
      default:
        return comm.Barrier();
    }
  }

 private:
  static absl::Status Compare(const Values& actual, const Values& expected) {
    const testing::AssertionResult same = SameBits(actual, expected);
    return same ? absl::OkStatus() : absl::InternalError(same.message());
  }

  absl::Status InPlace(Communicator& comm) const {
    Values data = inputs_[comm.rank()];
    if (trial_.operation == Operation::kBroadcast) {
      MUSTER_RETURN_IF_ERROR(comm.Broadcast(data.array(), root_));
      return Compare(data, inputs_[root_]);
    }
    if (trial_.operation == Operation::kReduce) {
      MUSTER_RETURN_IF_ERROR(comm.Reduce(data.array(), root_, trial_.op));
      return Compare(data, comm.rank() == root_ ? reduced_ : inputs_[comm.rank()]);
    }
    if (trial_.quantized) return comm.Allreduce(data.array(), {trial_.op, trial_.order, true});
    MUSTER_RETURN_IF_ERROR(Allreduce(comm, data));
    return Compare(data, reduced_);
  }

  absl::Status Allreduce(Communicator& comm, Values& data) const {
    const ReduceOptions options = {.op = trial_.op, .order = trial_.order};
    const auto choices = static_cast<unsigned>(trial_.memory);
    const auto drawn = choices == 0 ? 2 : std::mt19937(trial_.seed + comm.rank())() % choices;
    if (drawn == 2) return comm.Allreduce(data.array(), options);

    constexpr std::uint8_t kUntouched = 0x5a;
    const std::size_t margin = drawn * 24;
    const std::size_t bytes = data.array().bytes();
    MUSTER_ASSIGN_OR_RETURN(const auto all,
                            SharedArray<std::uint8_t>::Create(bytes + (2 * margin)));
    std::ranges::fill(all, kUntouched);
    std::copy_n(reinterpret_cast<std::uint8_t*>(data.data()), bytes, all.data() + margin);
    MUSTER_RETURN_IF_ERROR(
        comm.Allreduce({all.data() + margin, data.size(), data.type()}, options));
    std::copy_n(all.data() + margin, bytes, reinterpret_cast<std::uint8_t*>(data.data()));
    std::fill_n(all.data() + margin, bytes, kUntouched);
    const bool kept = std::cmp_equal(std::ranges::count(all, kUntouched), all.size());
    return kept ? absl::OkStatus() : absl::InternalError("it wrote outside its part of the array");
  }

  absl::Status ToParts(Communicator& comm) const {
    const bool reduces = trial_.operation == Operation::kReduceScatter;
    const Counts lengths = reduces ? ChunkLengths(trial_.count, ranks_) : Counts(ranks_, each_);
    const std::size_t begin = SumBefore(lengths, comm.rank());
    const std::size_t length = lengths[comm.rank()];
    const Values original = inputs_[comm.rank()].Slice(0, SumBefore(lengths, ranks_));
    Values input = original;
    Values apart(trial_.type, length);
    const Array output = trial_.in_place ? input.part(begin, length) : apart.array();
    MUSTER_RETURN_IF_ERROR(
        reduces ? comm.ReduceScatter(input.array(), output, trial_.op)
                : comm.Scatter(comm.rank() == root_ ? input.array() : Array(), output, root_));
    if (!trial_.in_place) MUSTER_RETURN_IF_ERROR(Compare(input, original));
    return Compare(trial_.in_place ? input.Slice(begin, length) : apart,
                   (reduces ? reduced_ : inputs_[root_]).Slice(begin, length));
  }

  absl::Status FromParts(Communicator& comm) const {
    const bool variable = trial_.operation == Operation::kVariableAllgather;
    const Counts lengths = variable ? counts_[0] : Counts(ranks_, each_);
    std::vector<Values> parts;
    parts.reserve(ranks_);
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      parts.push_back(inputs_[rank].Slice(0, lengths[rank]));
    }
    Values output(trial_.type, SumBefore(lengths, ranks_));
    Array input = parts[comm.rank()].array();
    if (trial_.in_place) {
      const Array place = output.part(SumBefore(lengths, comm.rank()), input.count);
      std::memcpy(place.data, input.data, input.bytes());
      input = place;
    }
    if (trial_.operation == Operation::kGather) {
      if (comm.rank() != root_) return comm.Gather(input, {}, root_);
      MUSTER_RETURN_IF_ERROR(comm.Gather(input, output.array(), root_));
    } else {
      MUSTER_RETURN_IF_ERROR(variable ? comm.Allgather(input, output.array(), lengths)
                                      : comm.Allgather(input, output.array()));
    }
    return Compare(output, Joined(parts));
  }

  absl::Status AllgatherBytes(Communicator& comm) const {
    std::vector<std::vector<std::byte>> parts;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      Values part = inputs_[rank].Slice(0, counts_[0][rank]);
      parts.emplace_back(part.data(), part.data() + part.array().bytes());
    }
    MUSTER_ASSIGN_OR_RETURN(const auto gathered, comm.AllgatherBytes(parts[comm.rank()]));
    return gathered == parts ? absl::OkStatus() : absl::InternalError("the parts are wrong");
  }

  absl::Status AllToAll(Communicator& comm) const {
    const bool variable = trial_.operation == Operation::kVariableAllToAll;
    const auto sent_by = [&](std::size_t rank) {
      return variable ? counts_[rank] : Counts(ranks_, each_);
    };
    const auto own = static_cast<std::size_t>(comm.rank());
    Counts received;
    std::vector<Values> parts;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      received.push_back(sent_by(rank)[own]);
      parts.push_back(inputs_[rank].Slice(SumBefore(sent_by(rank), own), received.back()));
    }
    Values input = inputs_[own].Slice(0, SumBefore(sent_by(own), ranks_));
    Values output(trial_.type, SumBefore(received, ranks_));
    MUSTER_RETURN_IF_ERROR(
        variable ? comm.AllToAll(input.array(), sent_by(own), output.array(), received)
                 : comm.AllToAll(input.array(), output.array()));
    return Compare(output, Joined(parts));
  }

  absl::Status Shift(Communicator& comm) const {
    const int size = comm.world_size();
    const int from = (comm.rank() + size - root_ - 1) % size;
    Values input = inputs_[comm.rank()];
    Values output(trial_.type, trial_.count);
    MUSTER_RETURN_IF_ERROR(
        comm.SendReceive(input.array(), (comm.rank() + root_ + 1) % size, output.array(), from));
    return Compare(output, inputs_[from]);
  }

  const Trial trial_;
  const std::size_t ranks_;
  const int root_;
  const std::size_t each_;
  std::vector<Values> inputs_;
  Values reduced_{DataType::kUint8, 0};
  std::vector<Counts> counts_;  // By sender and receiver.
};

}  // namespace

std::string Trial::ToString() const {
  return absl::StrFormat("%s of %d %s, op %d, order %d, root %d, in place %d, seed %d",
                         NameOf(operation), count, NameOf(type), static_cast<int>(op),
                         static_cast<int>(order), root, in_place, seed);
}

std::function<absl::Status(Communicator&)> Prepare(const Trial& trial, int ranks) {
  return [player = CallChecker(trial, ranks)](Communicator& comm) { return player.Play(comm); };
}

World Forced(int size, Links links, Algorithm algorithm) {
  World world(size, links);
  for (int rank = 0; rank < size; ++rank) world.options(rank).algorithm = algorithm;
  EXPECT_ALL_OK(world.Connect());
  return world;
}

testing::AssertionResult KeepsTheContract(World& world, const Trial& trial) {
  const std::vector<absl::Status> statuses = world.Run(Prepare(trial, world.size()));
  const auto failure = std::ranges::find_if_not(statuses, &absl::Status::ok);
  if (failure == statuses.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << trial.ToString() << " by " << NameOf(LastAlgorithm(world)) << ", on rank "
         << failure - statuses.begin() << " of " << world.size() << ": " << *failure;
}

Algorithm LastAlgorithm(World& world) {
  return world.communicator(0).RecentCalls().back().algorithm;
}

}  // namespace muster::test
