// One program for all targets. libFuzzer passes over the flags that start with two dashes:
//
//   muster-fuzz                                  lists the targets
//   muster-fuzz --target=NAME --seeds=FOLDER     writes a target's seeds there
//   muster-fuzz --target=NAME [FLAG | FOLDER | FILE]...
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "fuzz/target.h"
#include "support/temp_dir.h"

namespace {

namespace fuzz = muster::fuzz;

const fuzz::Target* chosen = nullptr;

absl::string_view TextOf(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

// NOLINTBEGIN(concurrency-mt-unsafe): it exits before any work is under way.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  fuzz::SilenceLogs();
  absl::string_view folder;
  for (absl::string_view argument : std::span(*arguments, *count)) {
    if (absl::ConsumePrefix(&argument, "--seeds=")) folder = argument;
    if (!absl::ConsumePrefix(&argument, "--target=")) continue;
    for (const fuzz::Target& target : fuzz::Targets()) {
      if (argument == target.name) chosen = &target;
    }
  }
  if (chosen == nullptr) {
    for (const fuzz::Target& target : fuzz::Targets()) std::puts(target.name);
    std::exit(*count > 1 ? 2 : 0);
  }
  if (folder.empty()) return 0;
  int number = 0;
  for (const fuzz::Input& seed : chosen->seeds()) {
    muster::test::WriteFile(absl::StrCat(folder, "/seed-", number++), fuzz::Join(seed));
  }
  std::exit(0);
}
// NOLINTEND(concurrency-mt-unsafe)

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen->run(fuzz::Split(TextOf(data, size)));
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, most);
  std::mt19937 random(seed);
  fuzz::Input input = fuzz::Split(TextOf(data, size));
  fuzz::Mutate(input, random);
  return fuzz::Join(input).copy(reinterpret_cast<char*>(data), most);
}
