#pragma once

#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

namespace muster::stand_in {

struct Transfer {
  int peer;
  bool sends;
  std::byte* data;  // On the host.
  std::size_t bytes;
};

// The ranks of one communicator. Their sockets have abstract names, so no death leaves a file.
//
// As over NVLink, nothing shows that a peer is gone: a call stays pending until `Cancel`, and then
// returns false. `Cancel` is for any thread, and the other calls are for one at a time.
class Peers {
 public:
  Peers(std::string id, int rank, int size);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  ~Peers() { Close(); }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(sockets_.size()); }

  bool Connect();
  // Makes the transfers side by side. Those of one peer and direction keep their order.
  bool Exchange(std::vector<Transfer> transfers);
  // `all` has room for `bytes` from each rank, and may hold `own`.
  bool Allgather(void* own, void* all, std::size_t bytes);
  void Cancel() { cancelled_ = true; }
  void Close();

 private:
  bool ConnectTo(int peer);
  bool Accept(int listener);

  const std::string id_;
  const int rank_;
  std::vector<int> sockets_;  // By rank.
  std::atomic<bool> cancelled_ = false;
};

}  // namespace muster::stand_in
