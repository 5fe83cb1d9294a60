#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "net/token.h"
#include "protocol/status/report.h"

// Single questions to a coordinator. Each is put once to every address, and the first answer
// counts.
//   Unavailable: no Muster coordinator answered within `timeout`; the message says what happened.
//   Unauthenticated, PermissionDenied: one has refused this client.
namespace muster {

// Whether a coordinator that does not lead answers there.
bool StandsBy(const HostPort& address, absl::Duration timeout);

struct Reading {
  status::Report report;
  SocketAddress source;
};

// Needs no token, and the report says only `standalone`. A closed port fails at once.
absl::StatusOr<Reading> Probe(const HostPort& address, absl::Duration timeout);
absl::StatusOr<Reading> Probe(const SocketAddress& address, absl::Duration timeout);

// How the job stands.
absl::StatusOr<Reading> FetchReport(const std::vector<HostPort>& coordinators,
                                    const std::string& token, absl::Duration timeout);

// Returns the replicas that it is about. Any error of the coordinator's is passed on.
absl::StatusOr<std::vector<ReplicaId>> Operate(const SocketAddress& coordinator,
                                               const std::string& token,
                                               const agents::OperatorRequest& request,
                                               absl::Duration timeout);

// Sends `request` to a method that answers once. Any error of the coordinator's is passed on.
absl::StatusOr<std::string> AskOnce(const SocketAddress& coordinator, const char* method,
                                    const Credential& credential, const std::string& request,
                                    absl::Duration timeout);

}  // namespace muster
