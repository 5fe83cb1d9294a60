#pragma once

#include <functional>
#include <memory>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "net/address.h"

namespace muster {

// Many streams, each on a connection of its own, all served by the thread that calls Run().
class Streams {
 public:
  class Handler {
   public:
    virtual ~Handler() = default;
    virtual void OnOpened(int stream) = 0;
    virtual absl::Status OnMessage(int stream, std::string bytes) = 0;
    virtual void OnTime(int stream) = 0;
  };

  Streams(const SocketAddress& address, const char* method, int count, Handler& handler);
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams();

  // Until `done`, or until a stream ends that was not cut. The first call opens them all.
  absl::Status Run(const std::function<bool()>& done);

  void Send(int stream, absl::Cord message);
  void WakeAt(int stream, absl::Time time);  // Unless it is to be woken sooner.
  void Cut(int stream);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace muster
