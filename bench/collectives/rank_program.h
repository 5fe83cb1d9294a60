#pragma once

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/bench/method.h"

// What the programs of this folder share. Each takes options and then cases, and its rank 0 prints
// a line of JSON for each case:
//
//   PROGRAM [--fixed-root] [--NAME[=VALUE]]... OPERATION:BYTES...
namespace muster::bench {

[[noreturn]] inline void Fail(const std::string& message) {
  std::cerr << message + "\n";
  std::_Exit(EXIT_FAILURE);
}

// `field` is one of /proc/self/status, such as "VmRSS:".
inline double ResidentBytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == field && status >> kibibytes) return kibibytes * 1024;
  }
  Fail("/proc/self/status has no " + field);
}

class Arguments {
 public:
  Arguments(int argc, char** argv) {
    for (const std::string word : std::span(argv + 1, argv + argc)) {
      if (!word.starts_with("--")) {
        cases_.push_back(ParseCase(word));
      } else if (const std::size_t equals = word.find('='); equals != std::string::npos) {
        options_[word.substr(0, equals)] = word.substr(equals + 1);
      } else {
        options_[word] = "";
      }
    }
  }

  const std::vector<cli::BenchCase>& cases() const { return cases_; }

  bool Has(const std::string& name) const { return options_.contains(name); }

  const std::string& Text(const std::string& name) const {
    if (!Has(name)) Fail(name + "=VALUE is required");
    return options_.at(name);
  }

  int Number(const std::string& name) const { return std::stoi(Text(name)); }

 private:
  cli::BenchCase ParseCase(const std::string& word) const {
    const std::size_t colon = word.find(':');
    const auto* name = std::ranges::find(cli::kOperationNames, word.substr(0, colon));
    if (colon == std::string::npos || name == cli::kOperationNames.end()) {
      Fail(word + " is not a case, such as allreduce:4096");
    }
    return {.operation = static_cast<cli::Operation>(name - cli::kOperationNames.begin()),
            .bytes = std::stoull(word.substr(colon + 1)),
            .fixed_root = Has("--fixed-root"),
            .quantized = Has("--quantized")};
  }

  std::map<std::string, std::string> options_;
  std::vector<cli::BenchCase> cases_;
};

inline void TimeCases(cli::BenchGroup& group, const Arguments& arguments, int rank, int ranks,
                      std::pmr::memory_resource* memory = std::pmr::new_delete_resource()) {
  for (cli::BenchCase what : arguments.cases()) {
    what.memory = memory;
    cli::Workload workload(what, rank, ranks);
    const std::optional<double> median = cli::MedianMicroseconds(group, workload);
    if (!median) {
      Fail(std::string(NameOf(what.operation)) + " of " + std::to_string(what.bytes) +
           " bytes failed or is wrong");
    }
    if (rank != 0) continue;
    std::cout << R"({"operation":")" << NameOf(what.operation) << R"(","bytes":)"
              << workload.bytes() << R"(,"median_us":)" << *median << R"(,"peak_bytes":)"
              << ResidentBytes("VmHWM:") << "}\n"
              << std::flush;
  }
}

}  // namespace muster::bench
