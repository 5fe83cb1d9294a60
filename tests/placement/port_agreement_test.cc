#include "placement/port_agreement.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <future>
#include <string>
#include <vector>

#include "base/posix.h"
#include "support/status.h"
#include "support/wait.h"

namespace muster {
namespace {

using test::StatusIs;
using testing::HasSubstr;

// This process stands in for hydra's proxy, and threads for the ranks. tests/interop has the real
// one.
class PortAgreementTest : public testing::Test {
 protected:
  PortAgreementTest() {
    std::array<int, 2> ends = {};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
    proxy_end_ = UniqueFd(ends[0]);
    rank_end_ = UniqueFd(ends[1]);
  }

  absl::StatusOr<std::string> Share(int rank, const std::string& text,
                                    absl::Duration timeout = test::kWaitTimeout) const {
    const Environment::Variables variables = {{"PMI_FD", std::to_string(rank_end_.get())}};
    return ShareFromHostingRank({.rank = rank, .world_size = 4, .hosts_coordinator = rank == 0},
                                Environment(variables), text, timeout);
  }

  UniqueFd proxy_end_;
  UniqueFd rank_end_;
};

TEST_F(PortAgreementTest, EveryRankGetsTheHostsTextAndPmiIsLeftForMpi) {
  for (const std::string& text : {std::string(), std::string(kMaxSharedTextBytes, 'x')}) {
    std::vector<std::future<absl::StatusOr<std::string>>> ranks;
    for (const int rank : {2, 0, 3, 1}) {
      ranks.push_back(std::async(std::launch::async, [this, rank, text] {
        return Share(rank, rank == 0 ? text : "ignored");
      }));
    }
    for (auto& rank : ranks) EXPECT_EQ(rank.get(), absl::StatusOr<std::string>(text));
  }
  pollfd proxy = {.fd = proxy_end_.get(), .events = POLLIN};
  EXPECT_EQ(poll(&proxy, 1, 0), 0);
}

TEST_F(PortAgreementTest, ATimeoutNamesWhoIsMissing) {
  EXPECT_THAT(Share(0, "text", absl::Milliseconds(20)),
              StatusIs(absl::StatusCode::kDeadlineExceeded, HasSubstr("ranks 1-3")));
  EXPECT_THAT(Share(1, "", absl::Milliseconds(20)),
              StatusIs(absl::StatusCode::kDeadlineExceeded, HasSubstr("rank 0")));
}

TEST_F(PortAgreementTest, RefusesATextOverTheLimit) {
  EXPECT_THAT(Share(0, std::string(kMaxSharedTextBytes + 1, 'x')),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("256 bytes")));
}

TEST_F(PortAgreementTest, WithoutAProxyItNamesTheRemedy) {
  EXPECT_THAT(ShareFromHostingRank({.world_size = 2}, Environment(), "", test::kWaitTimeout),
              StatusIs(absl::StatusCode::kFailedPrecondition, HasSubstr("MUSTER_COORDINATOR")));
}

}  // namespace
}  // namespace muster
