#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include <absl/strings/str_format.h>

#include "muster/data_type.h"
#include "muster/reduction.h"

namespace muster {

// Checks a call's arguments, and keeps the first flaw. Sound ones cost a few comparisons.
class Arguments {
 public:
  explicit Arguments(int ranks) : ranks_(ranks) {}

  bool sound() const { return flaw_.empty(); }
  const std::string& flaw() const { return flaw_; }

  // `what` is the argument's name.
  Arguments& Elements(const char* what, const ConstArray& array);
  Arguments& Rank(const char* what, int rank);
  Arguments& Reducible(const ConstArray& array, const ReduceOptions& options);

  // The array has `count` elements, which is `rule`.
  Arguments& Length(const char* what, const ConstArray& array, std::size_t count, const char* rule);
  Arguments& Divisible(const char* what, const ConstArray& array);

  // One count for each rank, and together the array's length.
  Arguments& Counts(const char* what, std::span<const std::size_t> counts, const ConstArray& array);

  // Both are sound and of one type. They lie apart, or the shorter is at `place` in the longer.
  Arguments& Pair(const ConstArray& input, const ConstArray& output,
                  std::optional<std::size_t> place);
  Arguments& Apart(const ConstArray& input, const ConstArray& output,
                   std::optional<std::size_t> place);

  // The flaw is formatted only if it is the first.
  template <typename... Values>
  Arguments& Require(bool holds, const absl::FormatSpec<Values...>& flaw, const Values&... values) {
    if (!holds && sound()) flaw_ = absl::StrFormat(flaw, values...);
    return *this;
  }

 private:
  const int ranks_;
  std::string flaw_;
};

}  // namespace muster
