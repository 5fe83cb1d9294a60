#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

namespace fashion_mnist {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

struct Flags {
  std::int64_t steps = 0;
  std::uint64_t seed = 0;
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::optional<std::string> checkpoint_dir;
  std::int64_t checkpoint_every = 100;
  bool json = false;
};

// Gives an exit status instead when it has printed the help or an error.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

}  // namespace fashion_mnist
