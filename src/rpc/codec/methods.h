#pragma once

// The gRPC methods of proto/muster/v1.
namespace muster {

inline constexpr const char* kParticipateMethod = "/muster.v1.Coordinator/Participate";
inline constexpr const char* kSessionMethod = "/muster.v1.Coordination/Session";
inline constexpr const char* kProbeMethod = "/muster.v1.Coordination/Probe";
inline constexpr const char* kStatusMethod = "/muster.v1.Coordination/Status";
inline constexpr const char* kLeadMethod = "/muster.v1.Coordination/Lead";
inline constexpr const char* kOperateMethod = "/muster.v1.Coordination/Operate";
inline constexpr const char* kSuperviseMethod = "/muster.v1.Agents/Supervise";
inline constexpr const char* kXlaRuntimeMethod = "/muster.v1.Coordination/OpenXlaRuntime";

inline constexpr const char* kHealthMethod = "/grpc.health.v1.Health/Check";
// Its answers have one field, the status.
inline constexpr const char* kServing = "\x08\x01";
inline constexpr const char* kNotServing = "\x08\x02";

}  // namespace muster
