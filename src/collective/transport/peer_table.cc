#include "collective/transport/peer_table.h"

#include <algorithm>
#include <utility>

#include "base/time.h"

namespace muster {

PeerTable::PeerTable(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
                     std::vector<Channels> opened)
    : settings_(std::move(settings)),
      abort_(std::move(abort)),
      cancellation_(settings_->cancellation.get()),
      by_position_(settings_->addresses.size()) {
  for (Channels& channels : opened) {
    Channels& known = Add(channels.position);
    known = std::move(channels);
  }
  fds_.reserve((3 * peers_.size()) + 2);
}

Peer& PeerTable::Add(int position) {
  auto& peer = by_position_[position] = std::make_unique<Peer>();
  peer->position = position;
  peer->name = settings_->NameOf(position);
  peer->address = settings_->addresses[position];
  const std::lock_guard lock(mutex_);
  peers_.push_back(peer.get());
  return *peer;
}

Peer& PeerTable::Reach(int position) {
  opener_->Want(position);
  return Add(position);
}

void PeerTable::set_opener(std::unique_ptr<LinkOpener> opener) {
  opener_ = std::move(opener);
  if (opener_ != nullptr) AdoptOpened();
}

absl::Status PeerTable::opener_error() const {
  if (other_opener_ != nullptr && !other_opener_->error().ok()) return other_opener_->error();
  return opener_ != nullptr ? opener_->error() : absl::OkStatus();
}

void PeerTable::AdoptOpened() {
  for (Channels& channels : opener_->TakeOpened()) {
    const int position = channels.position;
    Peer& peer = by_position_[position] != nullptr ? *by_position_[position] : Add(position);
    const std::lock_guard lock(mutex_);
    static_cast<Channels&>(peer) = std::move(channels);
    peer.opened_late = true;
    // This also shows the peer that from now on only a death ends the channel without a close
    // reason.
    peer.control->Ping();
    if (close_reason_) peer.control->Close(*close_reason_);
  }
}

void PeerTable::Poll(absl::Time deadline, const CallContext& context) {
  fds_.push_back({.fd = abort_->fd(), .events = POLLIN});
  if (cancellation_ != nullptr) fds_.push_back({.fd = cancellation_->fd(), .events = POLLIN});
  const std::size_t controls = fds_.size();
  for (const Peer* peer : peers_) {
    const bool open = peer->control != nullptr && !peer->ended();
    fds_.push_back(open ? peer->control->Watch() : pollfd{.fd = -1});
  }
  const std::size_t openers = fds_.size();
  if (opener_ != nullptr) opener_->Watch(fds_);
  if (other_opener_ != nullptr) other_opener_->Watch(fds_);

  if (poll(fds_.data(), fds_.size(), PollTimeout(deadline)) > 0) {
    for (std::size_t i = 0; i < peers_.size(); ++i) {
      if (fds_[controls + i].revents != 0) peers_[i]->control->Read(context.Toward(*peers_[i]));
    }
    if (std::ranges::any_of(std::span(fds_).subspan(openers), &pollfd::revents)) {
      if (other_opener_ != nullptr) other_opener_->Serve();
      if (opener_ != nullptr) opener_->Serve();
      if (opener_ != nullptr) AdoptOpened();
    }
  }
  fds_.clear();
}

const Peer* PeerTable::FindHungUp() {
  for (const Peer* peer : peers_)
    fds_.push_back({.fd = peer->confirmed() ? peer->control->fd() : -1, .events = POLLRDHUP});
  poll(fds_.data(), fds_.size(), 0);
  const auto index =
      static_cast<std::size_t>(std::ranges::find_if(fds_, &pollfd::revents) - fds_.begin());
  fds_.clear();
  return index < peers_.size() ? peers_[index] : nullptr;
}

void PeerTable::SendCloseReasons(CloseReason close_reason) {
  const std::lock_guard lock(mutex_);
  if (close_reason_) return;
  close_reason_ = std::move(close_reason);
  for (const Peer* peer : peers_) {
    if (peer->control != nullptr) peer->control->Close(*close_reason_);
  }
}

}  // namespace muster
