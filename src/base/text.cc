#include "base/text.h"

#include <array>
#include <cstddef>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

namespace muster {
namespace {

// The length of the printable UTF-8 character that starts `text`, or zero.
std::size_t PrintableLength(absl::string_view text) {
  const auto byte = [text](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  const unsigned lead = byte(0);
  if (lead < 0x80) return absl::ascii_isprint(byte(0)) ? 1 : 0;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const std::size_t length = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  if (text.size() < length) return 0;
  unsigned code = lead & (0x7FU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xC0U) != 0x80) return 0;
    code = code << 6U | (byte(i) & 0x3FU);
  }
  // Two-byte characters below 0xA0 are terminal controls; longer ones below these are overlong.
  constexpr std::array<unsigned, 3> kLowest = {0xA0, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  // These end a line, or reverse the text that follows them.
  const bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return code >= kLowest[length - 2] && code <= 0x10FFFF && !surrogate && !reorders ? length : 0;
}

}  // namespace

absl::string_view Trim(absl::string_view text) {
  return absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

std::string Printable(absl::string_view text) {
  std::string result;
  while (!text.empty()) {
    if (const std::size_t length = PrintableLength(text); length > 0) {
      result.append(text.data(), length);
      text.remove_prefix(length);
    } else {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
      text.remove_prefix(1);
    }
  }
  return result;
}

std::string Quoted(absl::string_view text) {
  constexpr std::size_t kShown = 200;
  return absl::StrCat("\"", Printable(text.substr(0, kShown)), text.size() > kShown ? "..." : "",
                      "\"");
}

std::string HumanBytes(std::uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return absl::StrCat(absl::StripSuffix(absl::StrFormat("%.1f", value), ".0"), " ", kUnits[unit]);
}

std::string HumanRanks(std::span<const ReplicaId> ranks) {
  constexpr int kMaxRuns = 8;
  if (ranks.empty()) return "no rank";
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  std::size_t first = 0;
  for (int run = 0; first < ranks.size() && run < kMaxRuns; ++run) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && Raw(ranks[last + 1]) == Raw(ranks[last]) + 1) ++last;
    absl::StrAppend(&text, run > 0 ? ", " : "", Raw(ranks[first]));
    if (last > first) absl::StrAppend(&text, last > first + 1 ? "-" : ", ", Raw(ranks[last]));
    first = last + 1;
  }
  if (first < ranks.size()) absl::StrAppend(&text, " and ", ranks.size() - first, " more");
  return text;
}

}  // namespace muster
