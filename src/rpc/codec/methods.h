#pragma once

// The methods of proto/muster/v1.
namespace muster {

inline constexpr const char* kParticipateMethod = "/muster.v1.Coordinator/Participate";
inline constexpr const char* kSessionMethod = "/muster.v1.Coordination/Session";
inline constexpr const char* kProbeMethod = "/muster.v1.Coordination/Probe";
inline constexpr const char* kStatusMethod = "/muster.v1.Coordination/Status";
inline constexpr const char* kLeadMethod = "/muster.v1.Coordination/Lead";
inline constexpr const char* kStandByMethod = "/muster.v1.Coordination/StandBy";
inline constexpr const char* kOperateMethod = "/muster.v1.Coordination/Operate";
inline constexpr const char* kSuperviseMethod = "/muster.v1.Agents/Supervise";
inline constexpr const char* kXlaRuntimeMethod = "/muster.v1.Coordination/OpenXlaRuntime";

}  // namespace muster
