#include "world.h"

#include <unistd.h>

#include <filesystem>
#include <system_error>
#include <thread>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "base/posix.h"
#include "base/status.h"
#include "support/temp_dir.h"
#include "support/wait.h"

namespace muster::test {

std::string LinksName(const testing::TestParamInfo<Links>& info) {
  if (info.param == Links::kMixed) return "Mixed";
  return info.param == Links::kTcp ? "Tcp" : "Shm";
}

Communicator::Options OptionsFor(int rank, std::vector<std::string> addresses, Links links) {
  Communicator::Options options = {.rank = rank,
                                   .addresses = std::move(addresses),
                                   .token = "the token",
                                   .timeout = absl::Minutes(10)};
  if (links == Links::kMixed) {
    options.memory_domain = static_cast<std::uint32_t>(rank / 2);
  } else {
    options.transport = links == Links::kTcp ? Transport::kTcp : Transport::kSharedMemory;
  }
  return options;
}

std::vector<absl::Status> OnThreads(int ranks, const std::function<absl::Status(int)>& body) {
  std::vector<absl::Status> results(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] { results[rank] = body(rank); });
  }
  threads.clear();
  return results;
}

World::World(int size, Links links) : communicators_(size) {
  RaiseOpenFileLimit();  // All ranks' sockets are in this one process.
  std::vector<std::string> addresses;
  for (int rank = 0; rank < size; ++rank) {
    listeners_.push_back(Listener::Bind({}).value());
    addresses.push_back(address(rank));
  }
  for (int rank = 0; rank < size; ++rank) options_.push_back(OptionsFor(rank, addresses, links));
}

absl::Status World::Connect(int rank) {
  MUSTER_ASSIGN_OR_RETURN(communicators_[rank],
                          Communicator::Connect(&listener(rank), options(rank)));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Group>> World::ConnectGroup(int rank) {
  MUSTER_ASSIGN_OR_RETURN(Settings settings, Settings::From(options(rank)));
  return Group::Connect(&listener(rank), std::move(settings));
}

std::vector<absl::Status> World::Connect() {
  return OnThreads(size(), [this](int rank) { return Connect(rank); });
}

std::vector<absl::Status> World::Run(const std::function<absl::Status(Communicator&)>& body) {
  return OnThreads(size(), [&](int rank) { return body(communicator(rank)); });
}

World Connected(int size, Links links) {
  World world(size, links);
  EXPECT_ALL_OK(world.Connect());
  return world;
}

absl::Status SumOnes(Communicator& communicator, std::size_t count) {
  std::vector<float> values(count, 1);
  MUSTER_RETURN_IF_ERROR(communicator.Allreduce(values));
  const bool right = values == std::vector(count, static_cast<float>(communicator.world_size()));
  return right ? absl::OkStatus() : absl::InternalError("the sum is wrong");
}

std::map<int, std::string> OpenFiles() {
  std::map<int, std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    const std::string target = std::filesystem::read_symlink(entry, ignored);
    if (!absl::StartsWith(target, "/proc/")) files[std::stoi(entry.path().filename())] = target;
  }
  return files;
}

bool IsAsleep(pid_t thread) {
  return absl::StrContains(ReadFile(absl::StrCat("/proc/", thread, "/stat")), ") S ");
}

Pending::Pending(std::function<absl::Status()> call)
    : result_(std::async(std::launch::async, [this, call = std::move(call)] {
        thread_ = gettid();
        return call();
      })) {}

pid_t Pending::AwaitSleep() const {
  EXPECT_TRUE(Eventually([this] { return thread_ != 0 && IsAsleep(thread_); }));
  return thread_;
}

}  // namespace muster::test
