#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>

#include "collective/transport/frame.h"
#include "collective/transport/link.h"

namespace muster {

// The current call's traffic with one peer: a queue of messages to it, and one message from it. A
// message is one frame, or is `cut` into frames of the link's stride.
class PeerQueue {
 public:
  static constexpr std::size_t kMaxUnsent = 32;

  std::size_t unsent() const { return posted_ - sent_; }
  bool expecting() const { return expecting_; }
  // Whether a message is still to come, or more than `may_be_unsent` are still to go.
  bool busy(std::size_t may_be_unsent = 0) const { return expecting_ || unsent() > may_be_unsent; }
  bool heard() const { return heard_; }  // A whole frame, since Clear().
  const IncomingFrame& incoming() const { return incoming_; }

  void Clear() {
    posted_ = sent_ = 0;
    heard_ = false;
  }

  void Post(const FrameHeader& label, std::span<const std::byte> payload, bool cut) {
    outgoing_[posted_++ % kMaxUnsent] = {.label = label, .rest = payload, .cut = cut};
  }

  void Borrow(const FrameHeader& label, std::size_t bytes) {
    incoming_.due = label.WithLength(bytes);
    incoming_.bytes = bytes;
    incoming_.lend = true;
    expecting_ = true;
  }

  void Expect(const FrameHeader& label, std::span<std::byte> payload, bool cut) {
    Borrow(label, payload.size());
    incoming_.destination = payload.data();
    incoming_.lend = false;
    uncut_ = cut ? payload.size() : 0;
  }

  void StopExpecting() { expecting_ = false; }

  // Each moves at most one frame of a long message, so that no queue starves another.
  Io PumpOut(Link& link) {
    Io io = Io::kBlocked;
    while (sent_ != posted_) {
      Message& message = outgoing_[sent_ % kMaxUnsent];
      const std::size_t bytes =
          message.cut ? std::min(message.rest.size(), link.stride()) : message.rest.size();
      const Io step = link.Send(message.label, message.rest.first(bytes));
      if (step != Io::kDone) return step == Io::kBlocked ? io : step;
      io = Io::kDone;
      message.rest = message.rest.subspan(bytes);
      if (!message.rest.empty()) break;
      ++sent_;
    }
    return io;
  }

  Io PumpIn(Link& link) {
    if (!expecting_) return Io::kBlocked;
    if (uncut_ != 0) {
      incoming_.bytes = std::min(uncut_, link.stride());
      incoming_.due = incoming_.due.WithLength(incoming_.bytes);
    }
    const Io io = link.Receive(incoming_);
    if (io != Io::kDone) return io;
    heard_ = true;
    lent_ = incoming_.lend;
    uncut_ -= std::min(uncut_, incoming_.bytes);
    expecting_ = uncut_ != 0;
    if (expecting_) incoming_.destination += incoming_.bytes;
    return io;
  }

  // Whether a payload was lent, and is now to be given back.
  bool TakeLoan() { return std::exchange(lent_, false); }

 private:
  struct Message {
    FrameHeader label;
    std::span<const std::byte> rest;
    bool cut = false;
  };

  std::size_t posted_ = 0;
  std::size_t sent_ = 0;
  std::size_t uncut_ = 0;  // What has yet to come of a long message.
  bool expecting_ = false;
  bool lent_ = false;
  bool heard_ = false;
  IncomingFrame incoming_;
  std::array<Message, kMaxUnsent> outgoing_;
};

}  // namespace muster
