#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/store.h"

namespace muster {

struct AddressBook {
  std::int64_t round = 0;
  std::vector<std::string> addresses;  // By rank.
  std::uint64_t generation = 0;        // The same on all ranks, and new each time.
};

// Gives every rank the address of each, through keys that nothing else may use.
//
// The store may outlive any number of processes, and ranks may differ in how often they have been
// here. So rank 0 opens a new round on each call, the others offer an address only to an open
// round, and each accepts only a book that has its own offer. Every address in a book was therefore
// offered during rank 0's present call.
//
// DeadlineExceeded names the ranks that did not come.
absl::StatusOr<AddressBook> ExchangeAddresses(const Store& store, int rank, int world_size,
                                              const std::string& address, absl::Duration timeout,
                                              std::int64_t last_round);

// Whether one of its ranks has been restarted since. `last_round`, above, is that of this process's
// last book, or zero.
bool IsStale(const Store& store, const AddressBook& book);

}  // namespace muster
