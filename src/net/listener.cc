#include "muster/listener.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "net/acceptor.h"
#include "net/address.h"
#include "net/fork_guard.h"
#include "net/socket.h"

namespace muster {
namespace {

std::string BareHost(absl::string_view host) {
  host = Trim(host);
  if (absl::StartsWith(host, "[") && absl::EndsWith(host, "]")) {
    host = host.substr(1, host.size() - 2);
  }
  return std::string(host);
}

absl::StatusOr<std::string> AdvertisedAddress(const Listener::Options& options,
                                              const SocketAddress& bound) {
  HostPort address = bound.host_port();
  if (std::string host = BareHost(options.advertised_host); !host.empty()) {
    address.host = std::move(host);
  }
  if (options.advertised_port != 0) address.port = options.advertised_port;
  if (address.host == "0.0.0.0" || address.host == "::") {
    return absl::InvalidArgumentError(absl::StrFormat(
        "peers cannot dial %s; set the advertised host to a name or address that they can reach",
        address.host));
  }
  if (std::ranges::count(address.host, ':') == 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the advertised host %s has a port; give that as the advertised port",
                        Quoted(address.host)));
  }
  std::string text = address.ToString();
  MUSTER_RETURN_IF_ERROR(WithContext(HostPort::Parse(text).status(), "the advertised host"));
  return text;
}

// The ports that only communicators keep open, by bound address.
class KeptPorts {
 public:
  static KeptPorts& Get() {
    static auto* const ports = new KeptPorts;
    return *ports;
  }

  void Add(const std::string& bound, const std::shared_ptr<Acceptor>& acceptor) {
    const std::lock_guard lock(mutex_);
    std::erase_if(ports_, [](const auto& port) { return port.second.expired(); });
    ports_[bound] = acceptor;
  }

  std::shared_ptr<Acceptor> Take(const std::string& bound) {
    const std::lock_guard lock(mutex_);
    const auto port = ports_.extract(bound);
    return port ? port.mapped().lock() : nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Acceptor>> ports_;
};

absl::StatusOr<std::shared_ptr<Acceptor>> OpenPort(const HostPort& wanted) {
  absl::StatusOr<UniqueFd> socket = ListenTcp(wanted);
  if (socket.ok()) return std::make_shared<Acceptor>(*std::move(socket));
  for (const SocketAddress& candidate : Resolve(wanted).value_or(std::vector<SocketAddress>())) {
    std::shared_ptr<Acceptor> kept = KeptPorts::Get().Take(candidate.host_port().ToString());
    if (kept && kept->fork_generation() == ForkGeneration()) return kept;
  }
  return socket.status();
}

}  // namespace

struct Listener::Port {
  std::shared_ptr<Acceptor> acceptor;
  std::string bound;
  std::string advertised;

  ~Port() {
    if (acceptor.use_count() > 1) KeptPorts::Get().Add(bound, acceptor);
  }
};

absl::StatusOr<Listener> Listener::Bind(const Options& options) {
  auto port = std::make_unique<Port>();
  MUSTER_ASSIGN_OR_RETURN(port->acceptor,
                          OpenPort({.host = BareHost(options.host), .port = options.port}));
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(port->acceptor->fd()));
  port->bound = bound.host_port().ToString();
  MUSTER_ASSIGN_OR_RETURN(port->advertised, AdvertisedAddress(options, bound));
  return Listener(std::move(port));
}

Listener::Listener(std::unique_ptr<Port> port) : port_(std::move(port)) {}
Listener::Listener(Listener&&) noexcept = default;
Listener& Listener::operator=(Listener&&) noexcept = default;
Listener::~Listener() = default;

const std::string& Listener::address() const { return port_->advertised; }
const std::shared_ptr<Acceptor>& Listener::shared_acceptor() { return port_->acceptor; }

}  // namespace muster
