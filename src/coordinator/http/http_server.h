#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "base/posix.h"
#include "coordinator/http/http.h"
#include "net/tls.h"

namespace muster {

// Speaks HTTP/1 on connections that it is handed. It ignores request bodies, and its pages may load
// only the server's own files, and run no script that is part of a page.
class HttpServer {
 public:
  static constexpr unsigned kMaxHeaderBytes = 32U << 10U;
  static constexpr unsigned kMaxBodyBytes = 64U << 10U;
  static constexpr unsigned kMostConnections = 256;
  static constexpr unsigned kMostConnectionsOfOneAddress = 32;

  explicit HttpServer(HttpHandler handler) : handler_(std::move(handler)) {}
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();  // Waits for the handlers that are running.

  // For one thread at a time. With `tls`, which must always be the same, it speaks HTTPS.
  void Serve(UniqueFd socket, const SocketAddress& peer, const ServerTls* tls = nullptr);

 private:
  struct Client {
    std::string host;
    int socket = -1;  // Negative once its thread has closed it.
    std::jthread thread;
  };

  const HttpHandler handler_;
  std::optional<TlsServer> tls_;  // From the first connection that needs it.
  std::mutex mutex_;              // For each client's `socket`.
  std::list<Client> clients_;
};

}  // namespace muster
