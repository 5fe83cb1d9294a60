#include "collective/transport/peer_table.h"

#include <algorithm>
#include <utility>

#include "base/time.h"

namespace muster {

PeerRoster::PeerRoster(std::shared_ptr<const Settings> settings,
                       std::shared_ptr<Cancellation> abort, std::vector<Connection> connections)
    : settings_(std::move(settings)),
      abort_(std::move(abort)),
      cancellation_(settings_->cancellation.get()),
      by_position_(settings_->addresses.size()) {
  for (Connection& connection : connections) {
    Connection& known = Add(connection.position);
    known = std::move(connection);
  }
  fds_.reserve((3 * peers_.size()) + 2);
}

Peer& PeerRoster::Add(int position) {
  auto& peer = by_position_[position] = std::make_unique<Peer>();
  peer->position = position;
  peer->name = settings_->NameOf(position);
  peer->address = settings_->addresses[position];
  const std::lock_guard lock(mutex_);
  peers_.push_back(peer.get());
  return *peer;
}

Peer& PeerRoster::Reach(int position) {
  opener_->Want(position);
  return Add(position);
}

void PeerRoster::set_opener(std::unique_ptr<LinkOpener> opener) {
  opener_ = std::move(opener);
  if (opener_ != nullptr) AdoptOpened();
}

absl::Status PeerRoster::opener_error() const {
  if (guest_ != nullptr && !guest_->error().ok()) return guest_->error();
  return opener_ != nullptr ? opener_->error() : absl::OkStatus();
}

void PeerRoster::AdoptOpened() {
  for (Connection& connection : opener_->TakeOpened()) {
    const int position = connection.position;
    Peer& peer = by_position_[position] != nullptr ? *by_position_[position] : Add(position);
    const std::lock_guard lock(mutex_);
    static_cast<Connection&>(peer) = std::move(connection);
    peer.opened_late = true;
    // This also shows the peer that from now on only a death ends the channel without a farewell.
    peer.control->CallRoll();
    if (farewell_) peer.control->Close(*farewell_);
  }
}

void PeerRoster::Poll(absl::Time deadline, const Scene& scene) {
  fds_.push_back({.fd = abort_->fd(), .events = POLLIN});
  if (cancellation_ != nullptr) fds_.push_back({.fd = cancellation_->fd(), .events = POLLIN});
  const std::size_t controls = fds_.size();
  for (const Peer* peer : peers_) {
    const bool open = peer->control != nullptr && !peer->ended();
    fds_.push_back({.fd = open ? peer->control->fd() : -1, .events = POLLIN});
  }
  const std::size_t openers = fds_.size();
  if (opener_ != nullptr) opener_->Watch(fds_);
  if (guest_ != nullptr) guest_->Watch(fds_);

  if (poll(fds_.data(), fds_.size(), PollTimeout(deadline)) > 0) {
    for (std::size_t i = 0; i < peers_.size(); ++i) {
      if (fds_[controls + i].revents != 0) peers_[i]->control->Read(scene.Toward(*peers_[i]));
    }
    if (std::ranges::any_of(std::span(fds_).subspan(openers), &pollfd::revents)) {
      if (guest_ != nullptr) guest_->Serve();
      if (opener_ != nullptr) opener_->Serve();
      if (opener_ != nullptr) AdoptOpened();
    }
  }
  fds_.clear();
}

void PeerRoster::SayFarewell(Farewell farewell) {
  const std::lock_guard lock(mutex_);
  if (farewell_) return;
  farewell_ = std::move(farewell);
  for (const Peer* peer : peers_) {
    if (peer->control != nullptr) peer->control->Close(*farewell_);
  }
}

}  // namespace muster
