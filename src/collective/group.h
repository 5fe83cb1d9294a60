#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "collective/algorithms/reduction.h"
#include "collective/algorithms/subgroup.h"
#include "collective/algorithms/topology.h"
#include "collective/settings.h"
#include "collective/transport/borrowed_port.h"
#include "collective/transport/connect.h"
#include "collective/transport/progress_engine.h"
#include "muster/listener.h"

namespace muster {

// A communicator's ranks: their links, where each one runs, and the subgroups that this one is in.
class Group {
 public:
  static absl::StatusOr<std::unique_ptr<Group>> Connect(Listener* listener, Settings settings);

  // Within a call of this group's.
  absl::StatusOr<std::unique_ptr<Group>> Split(int color, int key);

  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() = default;

  const Settings& settings() const { return *settings_; }
  ProgressEngine& engine() { return engine_; }
  Subgroup& all() { return all_; }
  Transport transport_to(int position) const;

  // An algorithm for allgathers and barriers that needs only the first links.
  Algorithm BootstrapAlgorithm() const;

  // By kHalving, or by kPerHost: within each host, then among the hosts' first ranks, and back.
  absl::Status AllreduceInSegments(const Reduction& reduction, Algorithm algorithm);

 private:
  Group(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
        BorrowedPort port, std::vector<Channels> opened);

  // The last step of connecting: a rank knows its own links, but algorithms depend on everyone's.
  absl::Status ExchangeLocations();
  absl::StatusOr<int> FindHost(std::optional<FdListener>& fd_listener,
                               std::vector<FdAddress>& fd_addresses);
  void FormSubgroups(std::vector<RankLocation> locations);

  absl::Status ReduceToFirstRanks(const Reduction& reduction);

  absl::Status OpenFirstLinks(Group& part, LinkOpener::Options options,
                              std::span<const FdAddress> fd_addresses);

  // Every rank's `own`.
  template <typename Info>
  absl::StatusOr<std::vector<Info>> Exchange(const Info& own);

  // Completes `options`. `fd_addresses` has every rank's.
  absl::StatusOr<std::unique_ptr<LinkOpener>> NewOpener(
      LinkOpener::Options options, std::span<const FdAddress> fd_addresses) const;

  const std::shared_ptr<const Settings> settings_;
  const BorrowedPort port_;
  std::uint64_t id_ = 0;
  std::vector<RankLocation> locations_;
  std::vector<Transport> transports_;
  ProgressEngine engine_;
  Scratch scratch_;
  Scratch widened_;
  Subgroup all_;
  std::optional<Subgroup> host_;
  std::optional<Subgroup> first_ranks_;  // If this rank is its host's first.
};

}  // namespace muster
