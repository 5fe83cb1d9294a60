#include "coordinator/server/health_service.h"

#include <utility>

#include "base/release.h"
#include "rpc/codec/methods.h"

namespace muster {
namespace {

constexpr const char* kHealthMethod = "/grpc.health.v1.Health/Check";
// Its answers have one field, the status.
constexpr const char* kServing = "\x08\x01";
constexpr const char* kNotServing = "\x08\x02";

}  // namespace

std::shared_ptr<RpcService> HealthService(std::function<bool()> serving) {
  auto service = std::make_shared<RpcService>();
  // Anyone may call it, so it reads nothing.
  service->AddMethod(
      {.path = kHealthMethod, .admit = [serving = std::move(serving)](ServerCall& call) {
         call.Finish(absl::Cord(serving() ? kServing : kNotServing));
         return absl::OkStatus();
       }});
  for (const char* path : {kParticipateMethod, kSessionMethod, kProbeMethod, kStatusMethod,
                           kLeadMethod, kOperateMethod, kSuperviseMethod}) {
    service->AddMethod({.path = path, .admit = [](ServerCall& call) {
                          absl::Status refusal = CheckRelease("the client", "");
                          call.Close(refusal, Release());
                          return refusal;
                        }});
  }
  return service;
}

}  // namespace muster
