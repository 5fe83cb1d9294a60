#pragma once

#include <poll.h>

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "collective/diagnosis/failure.h"
#include "collective/settings.h"
#include "collective/transport/link_opener.h"
#include "collective/transport/peer.h"
#include "muster/cancellation.h"

namespace muster {

// The peers that this rank has links with or wants links with, and all that it hears from them
// outside of frames. Not thread-safe, except for SendCloseReasons().
class PeerTable {
 public:
  PeerTable(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
            std::vector<Channels> opened);

  const Settings& settings() const { return *settings_; }
  std::span<Peer* const> peers() const { return peers_; }
  const Peer* Find(int position) const { return by_position_[position].get(); }

  // Begins to open a link if there is none.
  Peer& At(int position) {
    Peer* peer = by_position_[position].get();
    return peer != nullptr ? *peer : Reach(position);
  }

  // Needed unless all links are there from the start.
  void set_opener(std::unique_ptr<LinkOpener> opener);

  // While it is set, Poll() also serves the opener of another communicator.
  void set_other_opener(LinkOpener* other_opener) { other_opener_ = other_opener; }
  absl::Status opener_error() const;

  Cancellation& abort() { return *abort_; }
  const Cancellation* Cancelled() const {
    if (abort_->cancelled()) return abort_.get();
    return cancellation_ != nullptr && cancellation_->cancelled() ? cancellation_ : nullptr;
  }

  // What the next Poll() waits for, besides control channels, openers and cancellations.
  std::vector<pollfd>& watched() { return fds_; }
  void Poll(absl::Time deadline, const CallContext& context);

  // It reads nothing, as only a rank that waits may answer a ping.
  const Peer* FindHungUp();

  // Only the first counts.
  void SendCloseReasons(CloseReason close_reason);

 private:
  Peer& Add(int position);
  Peer& Reach(int position);
  void AdoptOpened();

  const std::shared_ptr<const Settings> settings_;
  const std::shared_ptr<Cancellation> abort_;
  const Cancellation* const cancellation_;
  std::vector<std::unique_ptr<Peer>> by_position_;
  std::unique_ptr<LinkOpener> opener_;
  LinkOpener* other_opener_ = nullptr;
  std::vector<pollfd> fds_;

  // Guards the writing of these two and of each peer's `control`, and their reading by others.
  std::mutex mutex_;
  std::vector<Peer*> peers_;
  std::optional<CloseReason> close_reason_;
};

}  // namespace muster
