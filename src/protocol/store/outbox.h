#pragma once

#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "protocol/store/calls.h"
#include "protocol/store/record.h"

namespace muster::store {

// What one event has led to. The machine's parts add to it, and its caller delivers it.
struct Outbox {
  std::vector<std::pair<CallId, Reply>> replies;
  std::vector<std::string> trouble;  // Lines for a log.
  Record record;  // Where the state is stored, no reply may go out before this is.

  void Answer(CallId call, Reply reply) { replies.emplace_back(call, std::move(reply)); }
  void Answer(CallId call, absl::Status status) { Answer(call, Reply{std::move(status)}); }
};

}  // namespace muster::store
