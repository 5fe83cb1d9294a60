#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <gmock/gmock.h>

#include "collective/algorithms/cost_model.h"
#include "collective/group.h"
#include "muster/communicator.h"
#include "muster/listener.h"
#include "support/status.h"

namespace muster::test {

// With kMixed, ranks 0 and 1 share memory, as do 2 and 3, and so on; all other pairs use TCP.
enum class Links : std::uint8_t { kTcp, kShm, kMixed };

inline LinkKind LinkKindOf(Links links) {
  return links == Links::kShm ? LinkKind::kSharedMemory : LinkKind::kLoopback;
}

// For suites that run on each kind of link.
inline auto AllLinks() { return testing::Values(Links::kTcp, Links::kShm, Links::kMixed); }
std::string LinksName(const testing::TestParamInfo<Links>& info);

// Options whose timeout no test outlasts.
Communicator::Options OptionsFor(int rank, std::vector<std::string> addresses, Links links);

// Runs `body` for ranks 0 to `ranks` - 1 at once, each on a thread, and returns their results.
std::vector<absl::Status> OnThreads(int ranks, const std::function<absl::Status(int)>& body);

// Ranks that are threads of this process, joined by real sockets and segments.
class World {
 public:
  // Binds the listeners. The options can be changed until Connect().
  World(int size, Links links);

  int size() const { return static_cast<int>(options_.size()); }
  Communicator::Options& options(int rank) { return options_.at(rank); }
  Listener& listener(int rank) { return listeners_.at(rank); }
  const std::string& address(int rank) { return listener(rank).address(); }
  Communicator& communicator(int rank) { return communicators_.at(rank).value(); }

  absl::Status Connect(int rank);
  std::vector<absl::Status> Connect();

  // What a communicator is made of, for a test that plays a rank in a way of its own.
  absl::StatusOr<std::unique_ptr<Group>> ConnectGroup(int rank);

  void Destroy(int rank) { communicators_.at(rank).reset(); }

  std::vector<absl::Status> Run(const std::function<absl::Status(Communicator&)>& body);

 private:
  std::vector<Listener> listeners_;
  std::vector<Communicator::Options> options_;
  std::vector<std::optional<Communicator>> communicators_;
};

// A world that is connected already.
World Connected(int size, Links links);

// Allreduces `count` ones, and fails unless each comes back as the world's size.
absl::Status SumOnes(Communicator& communicator, std::size_t count);

// What each open descriptor of this process refers to.
std::map<int, std::string> OpenFiles();

// Whether a thread, of any process, is blocked in the kernel.
bool IsAsleep(pid_t thread);

// A call on a thread of its own.
class Pending {
 public:
  explicit Pending(std::function<absl::Status()> call);

  pid_t AwaitSleep() const;  // Returns the thread's id.
  absl::Status Get() { return result_.get(); }

 private:
  std::atomic<pid_t> thread_ = 0;
  std::future<absl::Status> result_;
};

MATCHER_P(Blames, rank, "") { return BlamedRank(arg) == rank; }

inline auto OutOfStep(const std::string& one, const std::string& other) {
  using testing::HasSubstr;
  return StatusIs(absl::StatusCode::kFailedPrecondition,
                  testing::AllOf(HasSubstr("out of step"), HasSubstr(one), HasSubstr(other)));
}

}  // namespace muster::test

#define EXPECT_ALL_OK(statuses) EXPECT_THAT(statuses, testing::Each(absl::OkStatus()))
#define ASSERT_ALL_OK(statuses) ASSERT_THAT(statuses, testing::Each(absl::OkStatus()))
