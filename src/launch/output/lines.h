#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>
#include <absl/time/time.h>

namespace muster::launch {

// A longer line is relayed in pieces, and other workers' lines may come between them.
inline constexpr std::size_t kMaxLineBytes = std::size_t{1} << 20U;

// Holds back a stream's unfinished line, so that lines of different workers never mix.
class LineBuffer {
 public:
  struct Output {
    std::string lines;   // Whole ones, unless a line is too long.
    std::string status;  // The newest segment that ended in '\r', if any, without it.
  };

  explicit LineBuffer(bool with_status = false) : with_status_(with_status) {}

  Output Add(absl::string_view bytes);

  // For a file, where a progress bar would show only once it had ended. If the unfinished line has
  // been redrawn for 10 s, returns its earlier drawings as a line.
  std::string TakeProgress(absl::Time now);

  // At the end of the stream: the unfinished line, with a newline.
  std::string Finish();

 private:
  void SplitOffStatus(Output& output);

  bool with_status_;
  std::string pending_;
  // The front of `pending_` that went out as a status. It stays in case a newline follows, which
  // makes it a line that ends in CRLF.
  std::size_t shown_ = 0;
  bool in_long_line_ = false;
  absl::Time progress_due_ = absl::InfiniteFuture();
};

// Remembers the last lines of some output, for an error message.
class OutputTail {
 public:
  void Add(absl::string_view text);
  std::vector<std::string> Lines() const;

 private:
  std::string text_;
};

}  // namespace muster::launch
