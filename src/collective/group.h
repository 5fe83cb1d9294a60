#pragma once

#include <cstddef>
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

// A communicator's ranks: their links, where each one runs, and the teams that this one is in.
class Group {
 public:
  static absl::StatusOr<std::unique_ptr<Group>> Connect(Listener* listener, Settings settings,
                                                        int revision = kCollectiveRevision);

  // Within a call of this group's.
  absl::StatusOr<std::unique_ptr<Group>> Split(int color, int key);

  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() = default;

  const Settings& settings() const { return *settings_; }
  Mesh& mesh() { return mesh_; }
  Team& all() { return all_; }
  int revision() const { return all_.fabric().revision; }
  Transport transport_to(int position) const;

  // An algorithm for allgathers and barriers that needs only the first links.
  Algorithm Spreading() const;

  // Reduces within each host, then among the hosts' first ranks, and broadcasts within each host.
  absl::Status AllreducePerHost(const Reduction& reduction);

 private:
  Group(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
        BorrowedPort port, FirstLinks links);

  // The last step of connecting: a rank knows its own links, but algorithms depend on everyone's.
  absl::Status Introduce();
  absl::Status IntroduceInFirstRevision();
  absl::StatusOr<int> FindHost(std::optional<Mailbox>& mailbox, std::vector<Ticket>& tickets);
  void FormTeams(std::vector<Place> places);

  absl::Status OpenFirstLinks(Group& part, LinkOpener::Options options,
                              std::span<const Ticket> tickets);

  // Every rank's `own`.
  template <typename Card>
  absl::StatusOr<std::vector<Card>> Exchange(const Card& own);

  // Completes `options`. `tickets` has every rank's.
  absl::StatusOr<std::unique_ptr<LinkOpener>> NewOpener(LinkOpener::Options options,
                                                        std::span<const Ticket> tickets) const;

  const std::shared_ptr<const Settings> settings_;
  const BorrowedPort port_;
  std::uint64_t id_ = 0;
  std::vector<Place> places_;
  std::vector<Transport> transports_;
  Mesh mesh_;
  Scratch scratch_;
  Scratch widened_;
  Team all_;
  std::optional<Team> host_;
  std::optional<Team> leaders_;  // If this rank is its host's first.
};

}  // namespace muster
