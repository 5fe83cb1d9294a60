#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/ids.h"
#include "launch/policy/supervisor_env.h"

namespace muster::launch {

enum class Stream : std::uint8_t { kOut, kErr };

// This process's stdout and stderr. Threads do the writing, so that a reader that stalls never
// blocks the caller; O_NONBLOCK would also change the streams for the shell that shares them.
class Console {
 public:
  // Adds to the eventfd `wake`, unless that is -1, when full(), idle() or out_error() may have
  // changed.
  explicit Console(int wake);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();  // Waits until idle().

  // If a text does not end its line, and another writer's comes next, a newline goes between.
  void Write(Stream stream, LaunchId writer, std::string text);
  void Log(LogLevel level, std::string message);

  // Shows `text` on the terminal until anything else is written. Empty text clears it.
  void ShowStatus(std::string text);
  bool is_terminal() const { return is_terminal_; }  // Whether stderr is.

  // The caller should stop taking in text for a stream that is full.
  bool full(Stream stream) const;
  bool idle() const;

  // The errno of the first write to stdout that failed, or zero. What fails is dropped.
  int out_error() const;

 private:
  class Writer;
  Writer& WriterOf(Stream stream) const;

  bool is_terminal_;
  std::unique_ptr<Writer> err_;
  std::unique_ptr<Writer> out_;  // Null if both streams lead to one place, to keep lines whole.
};

}  // namespace muster::launch
