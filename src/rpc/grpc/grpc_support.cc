#include "rpc/grpc/grpc_support.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <pthread.h>

#include <atomic>
#include <mutex>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>
#include <grpc/support/log.h>

#include "base/log.h"
#include "rpc/stream/fork_check.h"

#ifdef __SANITIZE_THREAD__
// gRPC and abseil are not instrumented, so ThreadSanitizer sees their allocations and system calls
// but not their locks. Muster's own code never runs inside theirs, and so is still checked. The
// same holds for zlib and OpenSSL, which gRPC calls under those locks.
// A suppressed race costs as much as a reported one, so their calls are not looked at. That hides
// their close() of a socket that the ProtocolMux took, whose number is then used again. And a
// process may exit while gRPC is still joining threads of its own.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "called_from_lib:libgrpc.so\ncalled_from_lib:libgrpc++.so\ncalled_from_lib:libgpr.so\n"
         "called_from_lib:libssl.so\ncalled_from_lib:libcrypto.so\n"
         "called_from_lib:libz.so\nrace_top:accept4\nrace:PeekAtPreface\n"
         "race:grpc\nrace:libgpr\nrace:libupb\nrace:libprotobuf\nrace:libabsl_\n"
         "thread:grpc_core::Thread\n";
}
#endif

namespace muster {
namespace {

std::atomic<bool> running_at_fork = false;
std::atomic<bool> inherited = false;

}  // namespace

void PrepareGrpc() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Debian's abseil otherwise records a stack trace and takes a global lock for each of gRPC's.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef MUSTER_GRPC_HAS_OWN_LOG
    // gRPC logs an error for every stray connection.
    gpr_set_log_function(
        [](gpr_log_func_args* entry) { LogDebug(absl::StrCat("gRPC: ", entry->message)); });
#endif
    pthread_atfork([] { running_at_fork = inherited || grpc_is_initialized() != 0; }, nullptr,
                   [] { inherited = running_at_fork.load(); });
  });
}

absl::Status CheckGrpcIsUsable() { return inherited ? ForkedError() : absl::OkStatus(); }

std::optional<SocketAddress> ParsePeer(absl::string_view uri) {
  std::uint32_t port = 0;
  if (!absl::SimpleAtoi(uri.substr(uri.rfind(':') + 1), &port)) return std::nullopt;
  if (absl::ConsumePrefix(&uri, "ipv4:")) {
    sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    const std::string host(uri.substr(0, uri.find(':')));
    if (inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) return std::nullopt;
    return SocketAddress(reinterpret_cast<const sockaddr*>(&address), sizeof address);
  }
  if (absl::ConsumePrefix(&uri, "ipv6:%5B") || absl::ConsumePrefix(&uri, "ipv6:[")) {
    sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    const std::string host(uri.substr(0, uri.find_first_of("%]")));
    if (inet_pton(AF_INET6, host.c_str(), &address.sin6_addr) != 1) return std::nullopt;
    return SocketAddress(reinterpret_cast<const sockaddr*>(&address), sizeof address);
  }
  return std::nullopt;
}

}  // namespace muster
