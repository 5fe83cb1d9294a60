#include "collective/group.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <type_traits>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/random.h"
#include "base/status.h"
#include "collective/algorithms/data_movement.h"
#include "collective/transport/shm_handover.h"

namespace muster {
namespace {

// These travel as they lie in memory, like payloads.

// For finding the ranks of one host, where not all are linked.
struct FdListenerInfo {
  std::uint64_t machine = 0;
  std::uint64_t memory_domain = 0;
  FdAddress fd_address = {};  // Zeros for none.
};

struct LocationInfo {
  std::uint64_t machine = 0;
  std::uint64_t nonce = 0;
  std::int32_t host = 0;
  std::uint16_t processors = 0;
  Algorithm algorithm = Algorithm::kAuto;
  std::uint8_t zero = 0;
};

struct SplitInfo {
  std::int32_t color = 0;
  std::int32_t key = 0;
  FdAddress fd_address = {};
  std::uint32_t port = 0;  // Where it listens for now. Zero if its address still holds.
};

std::vector<int> Positions(int size) {
  std::vector<int> positions(size);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

std::optional<FdListener> OpenFdListener(const Settings& settings) {
  if (settings.transport == Transport::kTcp || settings.size() == 1) return std::nullopt;
  absl::StatusOr<FdListener> fd_listener = FdListener::Open();
  return fd_listener.ok() ? std::optional(*std::move(fd_listener)) : std::nullopt;
}

std::string WithPort(const std::string& address, std::uint32_t port) {
  if (port == 0) return address;
  absl::StatusOr<HostPort> parsed = HostPort::Parse(address);
  if (!parsed.ok()) return address;
  parsed->port = static_cast<std::uint16_t>(port);
  return parsed->ToString();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Group>> Group::Connect(Listener* listener, Settings settings) {
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<Cancellation> abort, Cancellation::Create());
  MUSTER_ASSIGN_OR_RETURN(std::vector<Channels> opened, ConnectLinks(listener, settings));
  BorrowedPort port;
  if (settings.size() > 1) {
    MUSTER_ASSIGN_OR_RETURN(port, BorrowedPort::Of(*listener));
  }
  std::unique_ptr<Group> group(new Group(std::make_shared<Settings>(std::move(settings)),
                                         std::move(abort), std::move(port), std::move(opened)));
  MUSTER_RETURN_IF_ERROR(
      group->engine_.Begin({.operation = Operation::kConnect}, group->BootstrapAlgorithm()));
  MUSTER_RETURN_IF_ERROR(group->ExchangeLocations());
  MUSTER_RETURN_IF_ERROR(group->engine_.Finish());
  return group;
}

Group::Group(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
             BorrowedPort port, std::vector<Channels> opened)
    : settings_(std::move(settings)),
      port_(std::move(port)),
      transports_(settings_->addresses.size(), Transport::kAuto),
      engine_(settings_, std::move(abort), std::move(opened)),
      all_(engine_, scratch_, Positions(settings_->size()), settings_->rank,
           {.ranks = settings_->size()}) {
  for (const Peer* peer : engine_.peer_table().peers())
    transports_[peer->position] = peer->link->transport();
}

Transport Group::transport_to(int position) const {
  return position >= 0 && position < settings_->size() ? transports_[position] : Transport::kAuto;
}

Algorithm Group::BootstrapAlgorithm() const {
  return IsFullMesh(settings_->size()) ? Algorithm::kDirect : Algorithm::kLog;
}

template <typename Info>
absl::StatusOr<std::vector<Info>> Group::Exchange(const Info& own) {
  static_assert(std::has_unique_object_representations_v<Info>);
  std::vector<Info> infos(settings_->addresses.size());
  MUSTER_RETURN_IF_ERROR(Allgather(all_, BootstrapAlgorithm(), std::as_bytes(std::span(&own, 1)),
                                   reinterpret_cast<std::byte*>(infos.data())));
  return infos;
}

absl::Status Group::ExchangeLocations() {
  std::optional<FdListener> fd_listener;
  std::vector<FdAddress> fd_addresses;
  int host = std::min(settings_->rank,
                      static_cast<int>(std::ranges::find(transports_, Transport::kSharedMemory) -
                                       transports_.begin()));
  const bool full_mesh = IsFullMesh(settings_->size());
  if (!full_mesh) {
    MUSTER_ASSIGN_OR_RETURN(host, FindHost(fd_listener, fd_addresses));
  }
  const RankLocation own = OwnLocation();
  MUSTER_ASSIGN_OR_RETURN(
      const std::vector<LocationInfo> infos,
      Exchange(LocationInfo{.machine = own.machine,
                            .nonce = RandomId(),
                            .host = host,
                            .processors = static_cast<std::uint16_t>(own.processors),
                            .algorithm = settings_->algorithm}));
  std::vector<RankLocation> locations;
  for (const LocationInfo& info : infos) {
    if (info.algorithm != infos[0].algorithm) {
      return engine_.GiveUp(absl::FailedPreconditionError(absl::StrFormat(
          "rank %d expects the algorithm %s, but rank %d expects %s; give every rank the same "
          "settings",
          settings_->NameOf(0), NameOf(infos[0].algorithm),
          settings_->NameOf(static_cast<int>(locations.size())), NameOf(info.algorithm))));
    }
    id_ = Mix(id_, info.nonce);
    locations.push_back({info.machine, std::max<int>(info.processors, 1), info.host});
  }
  FormSubgroups(std::move(locations));
  if (full_mesh) return absl::OkStatus();

  absl::StatusOr<std::unique_ptr<LinkOpener>> opener = NewOpener(
      {.settings = settings_, .acceptor = port_.IfOpen(), .fd_listener = std::move(fd_listener)},
      fd_addresses);
  if (!opener.ok()) return engine_.GiveUp(opener.status());
  engine_.peer_table().set_opener(*std::move(opener));
  return absl::OkStatus();
}

// The first rank whose fd listener this one can reach. Machines that were cloned look alike, so
// that they do is not enough.
absl::StatusOr<int> Group::FindHost(std::optional<FdListener>& fd_listener,
                                    std::vector<FdAddress>& fd_addresses) {
  fd_listener = OpenFdListener(*settings_);
  const FdListenerInfo own = {.machine = OwnLocation().machine,
                              .memory_domain = settings_->memory_domain,
                              .fd_address = fd_listener ? fd_listener->fd_address() : FdAddress()};
  MUSTER_ASSIGN_OR_RETURN(const std::vector<FdListenerInfo> infos, Exchange(own));
  for (const FdListenerInfo& info : infos) fd_addresses.push_back(info.fd_address);
  for (int position = 0; fd_listener && position < settings_->rank; ++position) {
    const FdListenerInfo& info = infos[position];
    if (info.machine == own.machine && info.memory_domain == own.memory_domain &&
        ReachFdListener(info.fd_address).ok()) {
      return position;
    }
  }
  return settings_->rank;
}

void Group::FormSubgroups(std::vector<RankLocation> locations) {
  locations_ = std::move(locations);
  const std::vector<int> everyone = Positions(settings_->size());
  all_.set_topology(TopologyOf(locations_, everyone));

  const int own = settings_->rank;
  std::vector<int> same_host;
  std::vector<int> first_ranks;
  std::set<int> hosts;
  for (const int position : everyone) {
    const bool shares_memory = locations_[position].host == locations_[own].host;
    if (shares_memory) same_host.push_back(position);
    if (hosts.insert(locations_[position].host).second) first_ranks.push_back(position);
    if (position != own && transports_[position] == Transport::kAuto) {
      transports_[position] = shares_memory ? Transport::kSharedMemory : Transport::kTcp;
    }
  }
  const auto form = [&](std::optional<Subgroup>& subgroup, const std::vector<int>& positions) {
    const auto rank = std::ranges::find(positions, own) - positions.begin();
    if (rank == std::ssize(positions)) return;
    subgroup.emplace(engine_, scratch_, positions, static_cast<int>(rank),
                     TopologyOf(locations_, positions));
  };
  form(host_, same_host);
  form(first_ranks_, first_ranks);
}

absl::StatusOr<std::unique_ptr<LinkOpener>> Group::NewOpener(
    LinkOpener::Options options, std::span<const FdAddress> fd_addresses) const {
  options.id = id_;
  for (int position = 0; position < settings_->size(); ++position) {
    if (transports_[position] == Transport::kSharedMemory)
      options.fd_addresses[position] = fd_addresses[position];
  }
  for (const Peer* peer : engine_.peer_table().peers()) options.linked.insert(peer->position);
  return LinkOpener::Create(std::move(options));
}

// The new group's links are opened within this group's call, which so sees a rank that fails.
absl::StatusOr<std::unique_ptr<Group>> Group::Split(int color, int key) {
  std::optional<FdListener> fd_listener = OpenFdListener(*settings_);
  if (!fd_listener && host_->size() > 1) {
    return engine_.GiveUp(ErrnoError("cannot split: cannot listen on a unix socket"));
  }
  const absl::StatusOr<BorrowedPort::Opening> opening =
      settings_->size() > 1 ? port_.Open() : BorrowedPort::Opening();
  if (!opening.ok()) return engine_.GiveUp(WithContext(opening.status(), "cannot split"));
  MUSTER_ASSIGN_OR_RETURN(
      const std::vector<SplitInfo> infos,
      Exchange(SplitInfo{color, key, fd_listener ? fd_listener->fd_address() : FdAddress(),
                         opening->other_port}));
  std::vector<int> members = Positions(settings_->size());
  std::erase_if(members, [&](int position) {
    return infos[position].color != color && position != settings_->rank;
  });
  std::ranges::sort(members, {},
                    [&](int position) { return std::pair(infos[position].key, position); });

  auto settings = std::make_shared<Settings>(settings_->Among(members));
  settings->timeout = engine_.timeout();
  const auto dialled = std::make_shared<Settings>(*settings);
  std::vector<RankLocation> locations;
  std::vector<FdAddress> fd_addresses;
  for (const int position : members) {
    std::string& address = dialled->addresses[locations.size()];
    address = WithPort(address, infos[position].port);
    locations.push_back(locations_[position]);
    fd_addresses.push_back(infos[position].fd_address);
  }
  absl::StatusOr<std::shared_ptr<Cancellation>> abort = Cancellation::Create();
  if (!abort.ok()) return engine_.GiveUp(abort.status());
  std::unique_ptr<Group> part(new Group(std::move(settings), *std::move(abort), port_, {}));
  part->id_ = Mix(Mix(id_, engine_.call().number), static_cast<std::uint32_t>(color));
  part->FormSubgroups(std::move(locations));
  if (members.size() > 1) {
    MUSTER_RETURN_IF_ERROR(OpenFirstLinks(
        *part,
        {.settings = dialled, .acceptor = opening->acceptor, .fd_listener = std::move(fd_listener)},
        fd_addresses));
  }
  MUSTER_RETURN_IF_ERROR(Barrier(all_, BootstrapAlgorithm()));

  // As after Connect(), so that calls are numbered alike.
  MUSTER_RETURN_IF_ERROR(
      part->engine_.Begin({.operation = Operation::kConnect}, BootstrapAlgorithm()));
  MUSTER_RETURN_IF_ERROR(part->engine_.Finish());
  return part;
}

absl::Status Group::OpenFirstLinks(Group& part, LinkOpener::Options options,
                                   std::span<const FdAddress> fd_addresses) {
  absl::StatusOr<std::unique_ptr<LinkOpener>> opener =
      part.NewOpener(std::move(options), fd_addresses);
  if (!opener.ok()) return engine_.GiveUp(opener.status());
  const Settings& settings = part.settings();
  for (int position = 0; position < settings.size(); ++position) {
    if (AreNeighbours(settings.size(), settings.rank, position)) (*opener)->Want(position);
  }
  MUSTER_RETURN_IF_ERROR(engine_.AwaitLinks(**opener));
  part.engine_.peer_table().set_opener(*std::move(opener));
  if (IsFullMesh(settings.size())) part.engine_.peer_table().set_opener(nullptr);
  return absl::OkStatus();
}

absl::Status Group::AllreduceInSegments(const Reduction& reduction, Algorithm algorithm) {
  const bool widens = reduction.spec.widens();
  const ReduceSpec spec = widens ? reduction.spec.Widened() : reduction.spec;
  const std::size_t length = Tuning::SegmentBytes(widens) / SizeOf(spec.type);
  for (std::size_t k = 0; k < PiecesPerChunk(reduction.count, 1, length); ++k) {
    const Chunk segment = PieceOf({.end = reduction.count}, length, k);
    const Bytes result = reduction.Output(all_, segment);
    std::byte* const values = widens ? widened_.Take(2 * result.size()) : result.data();
    if (widens) Widen(reduction.spec.type, result.data(), values, segment.size());
    Reduction part = Reduction::InPlace(spec, segment.size(), values);
    part.quantized = reduction.quantized;

    const bool per_host = algorithm == Algorithm::kPerHost;
    MUSTER_RETURN_IF_ERROR(per_host ? ReduceToFirstRanks(part) : Reduce(all_, algorithm, part));
    if (widens && (!per_host || first_ranks_)) {
      Narrow(reduction.spec.type, values, result.data(), segment.size());
    }
    if (!per_host) continue;
    MUSTER_RETURN_IF_ERROR(
        Broadcast(*host_, host_->Choose({Operation::kBroadcast, result.size()}), result, 0));
  }
  return absl::OkStatus();
}

absl::Status Group::ReduceToFirstRanks(const Reduction& reduction) {
  const Reduction within =
      Reduction::InPlace(reduction.spec.Partial(), reduction.count, reduction.output, 0);
  MUSTER_RETURN_IF_ERROR(Reduce(*host_, host_->Choose(within.AsTask(true)), within));
  if (!first_ranks_) return absl::OkStatus();
  return Reduce(*first_ranks_, first_ranks_->Choose(reduction.AsTask(true)), reduction);
}

}  // namespace muster
