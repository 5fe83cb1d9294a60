// Times an exact sum: a clear, TERMS additions and a read. It prints the seconds for each.
//
//   exact_sum_native --way=C++|C|bare --count=ELEMENTS --terms=TERMS --repeats=N

#include "muster/exact_sum.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <absl/time/clock.h>

#include "checks.h"

namespace muster::bench {
namespace {

using Sum = std::function<void(std::span<const float> term, std::span<float> total)>;

Sum InCxx(std::size_t count, int terms) {
  return [terms, sum = ValueOf(ExactSum::Create({.size = count, .max_terms = terms}))](
             std::span<const float> term, std::span<float> total) mutable {
    sum.Clear();
    for (int i = 0; i < terms; ++i) Check(sum.Add(term));
    Check(sum.Read(total));
  };
}

Sum InC(std::size_t count, int terms) {
  muster_exact_sum* made = nullptr;
  Check(muster_exact_sum_create(count, terms, 32, &made));
  return [terms, sum = std::shared_ptr<muster_exact_sum>(made, muster_exact_sum_free)](
             std::span<const float> term, std::span<float> total) {
    Check(muster_exact_sum_clear(sum.get()));
    for (int i = 0; i < terms; ++i) {
      Check(muster_exact_sum_add(sum.get(), term.data(), term.size(), 0));
    }
    Check(muster_exact_sum_read(sum.get(), total.data(), total.size(), 0));
  };
}

// It moves the same bytes, in doubles, and neither rounds nor checks.
Sum Bare(std::size_t count, int terms) {
  return [terms, sums = std::vector<double>(count)](std::span<const float> term,
                                                    std::span<float> total) mutable {
    std::ranges::fill(sums, 0);
    for (int i = 0; i < terms; ++i) {
      std::ranges::transform(sums, term, sums.begin(), std::plus());
      asm volatile("" ::: "memory");  // Or the compiler would join the passes.
    }
    std::ranges::transform(sums, total.begin(), [](double sum) { return static_cast<float>(sum); });
  };
}

void Run(const Arguments& arguments) {
  const std::string& way = arguments.Text("--way");
  const int terms = arguments.Number("--terms");
  const int repeats = arguments.Number("--repeats");
  std::vector<float> term(arguments.Number("--count"));
  std::vector<float> total(term.size());
  cli::Pattern(1).Fill(term);
  const Sum sum = (way == "C++" ? InCxx : way == "C" ? InC : Bare)(term.size(), terms);
  sum(term, total);
  const absl::Time began = absl::Now();
  for (int i = 0; i < repeats; ++i) sum(term, total);
  const double seconds = absl::ToDoubleSeconds(absl::Now() - began) / repeats;
  if (!cli::Pattern(static_cast<float>(terms)).Equals(total)) Fail("the sum is wrong");
  std::cout << seconds << "\n";
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) { muster::bench::Run({argc, argv}); }
