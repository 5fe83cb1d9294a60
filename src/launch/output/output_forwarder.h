#pragma once

#include <poll.h>

#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "base/posix.h"
#include "launch/output/console.h"
#include "launch/output/lines.h"

namespace muster::launch {

// Carries each worker's output from its pipes to the console, in whole lines. While the console is
// full the pipes are not read, so a worker waits for a slow reader as it would if run alone.
class OutputForwarder {
 public:
  // `copy` gets each rank's lines too. Ranks are local ones here.
  using Copy = std::function<void(ReplicaId rank, const std::string& lines)>;
  OutputForwarder(int workers, Console& console, Copy copy)
      : console_(console), copy_(std::move(copy)), sources_(workers) {}

  // `tag` goes before each of its lines on the console.
  void Attach(ReplicaId rank, LaunchId launch, UniqueFd out, UniqueFd err, std::string tag);

  // Relays what a dead worker left in its pipes, closes them, and returns its last lines.
  std::vector<std::string> Detach(ReplicaId rank);

  // Appends two entries for each rank. Give the same entries to Pump() after poll(2).
  void AddPollEntries(std::vector<pollfd>& entries) const;
  void Pump(std::span<const pollfd> entries);

 private:
  struct Channel {
    Stream stream = Stream::kOut;
    UniqueFd pipe;
    LineBuffer buffer;
    bool in_line = false;
  };
  struct Source {
    LaunchId launch = {};
    std::array<Channel, 2> channels;
    OutputTail tail;
    std::string tag;
  };

  std::size_t Read(Source& source, Channel& channel);  // Returns the number of bytes.
  void Emit(Source& source, Channel& channel, std::string text);

  Console& console_;
  Copy copy_;
  std::vector<Source> sources_;
  std::size_t first_ = 0;  // Takes turns, so that no rank starves when the console keeps filling.
  std::vector<char> bytes_ = std::vector<char>(std::size_t{1} << 16U);
};

}  // namespace muster::launch
