#include "launch/output/lines.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

namespace muster::launch {
namespace {

constexpr std::size_t kTailBytes = 4096;
constexpr std::ptrdiff_t kTailLines = 10;
constexpr absl::Duration kProgressInterval = absl::Seconds(10);

}  // namespace

LineBuffer::Output LineBuffer::Add(absl::string_view bytes) {
  Output output;
  if (bytes.empty()) return output;
  if (bytes.front() != '\n') pending_.erase(0, shown_);
  shown_ = 0;
  if (const std::size_t last = bytes.rfind('\n'); last != absl::string_view::npos) {
    output.lines = std::exchange(pending_, {});
    output.lines.append(bytes.data(), last + 1);
    bytes.remove_prefix(last + 1);
    in_long_line_ = false;
    progress_due_ = absl::InfiniteFuture();
  }
  pending_.append(bytes.data(), bytes.size());
  if (with_status_ && bytes.find('\r') != absl::string_view::npos) SplitOffStatus(output);
  if (pending_.size() > kMaxLineBytes) {
    output.lines += pending_;
    pending_.clear();
    shown_ = 0;
    in_long_line_ = true;
  }
  return output;
}

void LineBuffer::SplitOffStatus(Output& output) {
  const std::size_t end = pending_.rfind('\r');
  const std::size_t before = end == 0 ? std::string::npos : pending_.rfind('\r', end - 1);
  const std::size_t begin = before == std::string::npos ? 0 : before + 1;
  output.status = pending_.substr(begin, end - begin);
  const bool at_end = end + 1 == pending_.size();
  pending_.erase(0, at_end ? begin : end + 1);
  shown_ = at_end ? pending_.size() : 0;
}

std::string LineBuffer::TakeProgress(absl::Time now) {
  if (with_status_ || pending_.size() < 2) return "";
  progress_due_ = std::min(progress_due_, now + kProgressInterval);
  if (now < progress_due_) return "";
  // One at the very end may be the first half of a CRLF.
  const std::size_t end = pending_.rfind('\r', pending_.size() - 2);
  if (end == std::string::npos || end == 0) return "";
  std::string line = pending_.substr(0, end) + '\n';
  pending_.erase(0, end + 1);
  progress_due_ = now + kProgressInterval;
  return line;
}

std::string LineBuffer::Finish() {
  std::string rest = pending_.substr(shown_);
  if (!rest.empty() || in_long_line_) rest += '\n';
  *this = LineBuffer(with_status_);
  return rest;
}

void OutputTail::Add(absl::string_view text) {
  if (text.size() > kTailBytes) text.remove_prefix(text.size() - kTailBytes);
  text_.append(text.data(), text.size());
  if (text_.size() > kTailBytes) text_.erase(0, text_.size() - kTailBytes);
}

std::vector<std::string> OutputTail::Lines() const {
  const std::string text = absl::StrReplaceAll(text_, {{"\t", "    "}});
  std::vector<std::string> lines =
      absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace());
  lines.erase(lines.begin(), lines.end() - std::min(kTailLines, std::ssize(lines)));
  return lines;
}

}  // namespace muster::launch
