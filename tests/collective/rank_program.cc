// A rank in a process of its own, for tests to kill and stop. It prints its address, connects,
// prints "connected", and then either passes a barrier and exits or repeats a call until that
// fails.
//
//   collective_rank barrier|ones|OPERATION,COUNT,ROOT,ALGORITHM,TYPE,QUANTIZED,MEMORY,ORDER
//                   LINKS RANK ADDRESS...

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>

#include "muster/communicator.h"
#include "muster/shared_array.h"
#include "trial.h"
#include "world.h"

namespace {

int SumOnes(muster::Communicator& comm) {
  const auto ones = muster::SharedArray<float>::Create(muster::test::kLongSharedCount).value();
  while (true) {
    std::ranges::fill(ones, 1);
    if (!comm.Allreduce(ones).ok()) return 1;
    if (std::ranges::count(ones, comm.world_size()) != std::ssize(ones)) return 2;
  }
}

}  // namespace

int main(int argc, char** argv) {
  using muster::Communicator;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::string& mode = arguments.at(0);
  const std::vector<std::string> fields = absl::StrSplit(mode, ',');
  const auto number = [&](std::size_t i) {
    return fields.size() > 1 ? std::stoi(fields.at(i)) : 0;
  };
  const auto links = static_cast<muster::test::Links>(std::stoi(arguments.at(1)));
  const int rank = std::stoi(arguments.at(2));
  std::vector<std::string> addresses(arguments.begin() + 3, arguments.end());

  muster::Listener listener = muster::Listener::Bind({}).value();
  addresses.at(rank) = listener.address();
  std::cout << listener.address() << '\n' << std::flush;
  Communicator::Options options = muster::test::OptionsFor(rank, addresses, links);
  options.algorithm = static_cast<muster::Algorithm>(number(3));
  Communicator comm = Communicator::Connect(&listener, options).value();
  std::cout << "connected\n" << std::flush;

  if (mode == "barrier") _exit(comm.Barrier().ok() ? 0 : 1);  // Without the destructor.
  if (mode == "ones") return SumOnes(comm);
  const auto call = muster::test::Prepare({.operation = static_cast<muster::Operation>(number(0)),
                                           .count = static_cast<std::size_t>(number(1)),
                                           .type = static_cast<muster::DataType>(number(4)),
                                           .order = static_cast<muster::ReduceOrder>(number(7)),
                                           .root = number(2),
                                           .quantized = number(5) != 0,
                                           .memory = static_cast<muster::test::Memory>(number(6))},
                                          comm.world_size());
  absl::Status status;
  while (status.ok()) status = call(comm);
  return absl::IsInternal(status) ? 2 : 1;  // A wrong result, or a failure.
}
