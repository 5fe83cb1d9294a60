#include "rpc/client/probe.h"

#include <utility>

#include <absl/strings/str_cat.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/client/dial.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/report_codec.h"
#include "rpc/codec/shared_tables.h"

namespace muster {
namespace {

absl::Status Nobody(const std::string& where, const absl::Status& why) {
  return absl::UnavailableError(
      absl::StrCat("no Muster coordinator answers at ", Printable(where), ": ", why.message()));
}

absl::StatusOr<Reading> Read(const std::vector<SocketAddress>& addresses, const std::string& where,
                             const ClientStream::Options& options, absl::Duration timeout) {
  const Dialed dialed =
      DialFirst(addresses, options, timeout, [] { return CheckInterrupt().ok(); });
  MUSTER_RETURN_IF_ERROR(dialed.status.ok() ? absl::OkStatus() : CheckInterrupt());
  if (IsRefusal(dialed.status)) return dialed.status;
  if (!dialed.status.ok()) return Nobody(where, dialed.status);
  absl::StatusOr<status::Report> report = session::DecodeReport(dialed.first_message);
  if (!report.ok()) return Nobody(where, report.status());
  return Reading{*std::move(report), dialed.stream->address()};
}

absl::StatusOr<Reading> Read(const std::vector<HostPort>& names,
                             const ClientStream::Options& options, absl::Duration timeout) {
  const absl::StatusOr<std::vector<SocketAddress>> addresses = ResolveAll(names);
  if (!addresses.ok()) return Nobody(JoinAddresses(names), addresses.status());
  return Read(*addresses, JoinAddresses(names), options, timeout);
}

}  // namespace

absl::StatusOr<Reading> Probe(const HostPort& address, absl::Duration timeout) {
  return Read({address}, {.method = kProbeMethod}, timeout);
}

absl::StatusOr<Reading> Probe(const SocketAddress& address, absl::Duration timeout) {
  return Read({address}, address.host_port().ToString(), {.method = kProbeMethod}, timeout);
}

bool StandsBy(const HostPort& address, absl::Duration timeout) {
  const absl::StatusOr<std::vector<SocketAddress>> numbers = Resolve(address);
  if (!numbers.ok()) return false;
  return DialFirst(*numbers, {.method = kStandByMethod}, timeout, [] { return true; }).status.ok();
}

absl::StatusOr<Reading> FetchReport(const std::vector<HostPort>& coordinators,
                                    const std::string& token, absl::Duration timeout) {
  return Read(coordinators, {.method = kStatusMethod, .credential = {token}}, timeout);
}

absl::StatusOr<std::vector<ReplicaId>> Operate(const SocketAddress& coordinator,
                                               const std::string& token,
                                               const agents::OperatorRequest& request,
                                               absl::Duration timeout) {
  const std::string wire = tables::ToBytes<v1::OperatorRequest>(request);
  MUSTER_ASSIGN_OR_RETURN(const std::string bytes,
                          AskOnce(coordinator, kOperateMethod, {token}, wire, timeout));
  v1::Chosen answer;
  if (!answer.ParseFromString(bytes))
    return absl::DataLossError("the coordinator's answer is malformed");
  return tables::FromWire<std::vector<ReplicaId>>(answer.replicas());
}

absl::StatusOr<std::string> AskOnce(const SocketAddress& coordinator, const char* method,
                                    const Credential& credential, const std::string& request,
                                    absl::Duration timeout) {
  ClientStream stream(coordinator, {.method = method, .credential = credential});
  const absl::Time deadline = MonotonicNow() + timeout;
  while (MonotonicNow() < deadline) {
    const ClientStream::Event event = stream.Next(WakeBy(deadline));
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    if (event == ClientStream::Event::kOpened) stream.Send(absl::Cord(request));
    if (event == ClientStream::Event::kMessage) return stream.TakeMessage();
    if (event == ClientStream::Event::kEnded) return stream.status();
  }
  return absl::DeadlineExceededError("the coordinator did not answer within " +
                                     HumanDuration(timeout));
}

}  // namespace muster
