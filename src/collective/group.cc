#include "collective/group.h"

#include <algorithm>
#include <array>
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

// Cards travel as they lie in memory, like payloads.

// For finding the ranks of one host, where not all are linked.
struct MailCard {
  std::uint64_t machine = 0;
  std::uint64_t memory_domain = 0;
  Ticket ticket = {};  // Zeros for none.
};

struct PlaceCard {
  std::uint64_t machine = 0;
  std::uint64_t nonce = 0;
  std::int32_t host = 0;
  std::uint16_t processors = 0;
  Algorithm algorithm = Algorithm::kAuto;
  std::uint8_t zero = 0;
};

struct SplitCard {
  std::int32_t color = 0;
  std::int32_t key = 0;
  Ticket ticket = {};
  std::uint32_t port = 0;  // Where it listens for now. Zero if its address still holds.
};

std::vector<int> Positions(int size) {
  std::vector<int> positions(size);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

std::optional<Mailbox> OpenMailbox(const Settings& settings) {
  if (settings.transport == Transport::kTcp || settings.size() == 1) return std::nullopt;
  absl::StatusOr<Mailbox> mailbox = Mailbox::Open();
  return mailbox.ok() ? std::optional(*std::move(mailbox)) : std::nullopt;
}

std::string WithPort(const std::string& address, std::uint32_t port) {
  if (port == 0) return address;
  absl::StatusOr<HostPort> parsed = HostPort::Parse(address);
  if (!parsed.ok()) return address;
  parsed->port = static_cast<std::uint16_t>(port);
  return parsed->ToString();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Group>> Group::Connect(Listener* listener, Settings settings,
                                                      int revision) {
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<Cancellation> abort, Cancellation::Create());
  MUSTER_ASSIGN_OR_RETURN(FirstLinks links, ConnectLinks(listener, settings, revision));
  BorrowedPort port;
  if (settings.size() > 1) {
    MUSTER_ASSIGN_OR_RETURN(port, BorrowedPort::Of(*listener));
  }
  std::unique_ptr<Group> group(new Group(std::make_shared<Settings>(std::move(settings)),
                                         std::move(abort), std::move(port), std::move(links)));
  MUSTER_RETURN_IF_ERROR(
      group->mesh_.Begin({.operation = Operation::kConnect}, group->Spreading()));
  MUSTER_RETURN_IF_ERROR(group->revision() == 0 ? group->IntroduceInFirstRevision()
                                                : group->Introduce());
  MUSTER_RETURN_IF_ERROR(group->mesh_.Finish());
  return group;
}

Group::Group(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
             BorrowedPort port, FirstLinks links)
    : settings_(std::move(settings)),
      port_(std::move(port)),
      transports_(settings_->addresses.size(), Transport::kAuto),
      mesh_(settings_, std::move(abort), std::move(links.connections)),
      all_(mesh_, scratch_, Positions(settings_->size()), settings_->rank,
           {.ranks = settings_->size(), .revision = links.revision}) {
  for (const Peer* peer : mesh_.roster().peers())
    transports_[peer->position] = peer->link->transport();
}

Transport Group::transport_to(int position) const {
  return position >= 0 && position < settings_->size() ? transports_[position] : Transport::kAuto;
}

Algorithm Group::Spreading() const {
  return revision() == 0 || IsFullMesh(settings_->size()) ? Algorithm::kDirect : Algorithm::kLog;
}

template <typename Card>
absl::StatusOr<std::vector<Card>> Group::Exchange(const Card& own) {
  static_assert(std::has_unique_object_representations_v<Card>);
  std::vector<Card> cards(settings_->addresses.size());
  MUSTER_RETURN_IF_ERROR(Allgather(all_, Spreading(), std::as_bytes(std::span(&own, 1)),
                                   reinterpret_cast<std::byte*>(cards.data())));
  return cards;
}

absl::Status Group::IntroduceInFirstRevision() {
  const std::uint8_t has_tcp = std::ranges::count(transports_, Transport::kTcp) != 0 ? 1 : 0;
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::uint8_t> cards, Exchange(has_tcp));
  const Medium medium = std::ranges::max(cards) != 0 ? Medium::kLoopback : Medium::kSharedMemory;
  all_.set_fabric({.ranks = all_.size(), .medium = medium, .revision = 0});
  return absl::OkStatus();
}

absl::Status Group::Introduce() {
  std::optional<Mailbox> mailbox;
  std::vector<Ticket> tickets;
  int host = std::min(settings_->rank,
                      static_cast<int>(std::ranges::find(transports_, Transport::kSharedMemory) -
                                       transports_.begin()));
  const bool full_mesh = IsFullMesh(settings_->size());
  if (!full_mesh) {
    MUSTER_ASSIGN_OR_RETURN(host, FindHost(mailbox, tickets));
  }
  const Place own = OwnPlace();
  MUSTER_ASSIGN_OR_RETURN(
      const std::vector<PlaceCard> cards,
      Exchange(PlaceCard{.machine = own.machine,
                         .nonce = RandomId(),
                         .host = host,
                         .processors = static_cast<std::uint16_t>(own.processors),
                         .algorithm = settings_->algorithm}));
  std::vector<Place> places;
  for (const PlaceCard& card : cards) {
    if (card.algorithm != cards[0].algorithm) {
      return mesh_.GiveUp(absl::FailedPreconditionError(absl::StrFormat(
          "rank %d expects the algorithm %s, but rank %d expects %s; give every rank the same "
          "settings",
          settings_->NameOf(0), NameOf(cards[0].algorithm),
          settings_->NameOf(static_cast<int>(places.size())), NameOf(card.algorithm))));
    }
    id_ = Mix(id_, card.nonce);
    places.push_back({card.machine, std::max<int>(card.processors, 1), card.host});
  }
  FormTeams(std::move(places));
  if (full_mesh) return absl::OkStatus();

  absl::StatusOr<std::unique_ptr<LinkOpener>> opener = NewOpener(
      {.settings = settings_, .acceptor = port_.IfOpen(), .mailbox = std::move(mailbox)}, tickets);
  if (!opener.ok()) return mesh_.GiveUp(opener.status());
  mesh_.roster().set_opener(*std::move(opener));
  return absl::OkStatus();
}

// The first rank whose mailbox this one can reach. Machines that were cloned look alike, so that
// they do is not enough.
absl::StatusOr<int> Group::FindHost(std::optional<Mailbox>& mailbox, std::vector<Ticket>& tickets) {
  mailbox = OpenMailbox(*settings_);
  const MailCard own = {.machine = OwnPlace().machine,
                        .memory_domain = settings_->memory_domain,
                        .ticket = mailbox ? mailbox->ticket() : Ticket()};
  MUSTER_ASSIGN_OR_RETURN(const std::vector<MailCard> cards, Exchange(own));
  for (const MailCard& card : cards) tickets.push_back(card.ticket);
  for (int position = 0; mailbox && position < settings_->rank; ++position) {
    const MailCard& card = cards[position];
    if (card.machine == own.machine && card.memory_domain == own.memory_domain &&
        ReachMailbox(card.ticket).ok()) {
      return position;
    }
  }
  return settings_->rank;
}

void Group::FormTeams(std::vector<Place> places) {
  places_ = std::move(places);
  const std::vector<int> everyone = Positions(settings_->size());
  all_.set_fabric(FabricOf(places_, everyone));

  const int own = settings_->rank;
  std::vector<int> housemates;
  std::vector<int> leaders;
  std::set<int> hosts;
  for (const int position : everyone) {
    const bool housemate = places_[position].host == places_[own].host;
    if (housemate) housemates.push_back(position);
    if (hosts.insert(places_[position].host).second) leaders.push_back(position);
    if (position != own && transports_[position] == Transport::kAuto) {
      transports_[position] = housemate ? Transport::kSharedMemory : Transport::kTcp;
    }
  }
  const auto form = [&](std::optional<Team>& team, const std::vector<int>& positions) {
    const auto rank = std::ranges::find(positions, own) - positions.begin();
    if (rank == std::ssize(positions)) return;
    team.emplace(mesh_, scratch_, positions, static_cast<int>(rank), FabricOf(places_, positions));
  };
  form(host_, housemates);
  form(leaders_, leaders);
}

absl::StatusOr<std::unique_ptr<LinkOpener>> Group::NewOpener(
    LinkOpener::Options options, std::span<const Ticket> tickets) const {
  options.id = id_;
  for (int position = 0; position < settings_->size(); ++position) {
    if (transports_[position] == Transport::kSharedMemory)
      options.tickets[position] = tickets[position];
  }
  for (const Peer* peer : mesh_.roster().peers()) options.linked.insert(peer->position);
  return LinkOpener::Create(std::move(options));
}

// The new group's links are opened within this group's call, which so sees a rank that fails.
absl::StatusOr<std::unique_ptr<Group>> Group::Split(int color, int key) {
  std::optional<Mailbox> mailbox = OpenMailbox(*settings_);
  if (!mailbox && host_->size() > 1) {
    return mesh_.GiveUp(ErrnoError("cannot split: cannot listen on a unix socket"));
  }
  const absl::StatusOr<BorrowedPort::Opening> opening =
      settings_->size() > 1 ? port_.Open() : BorrowedPort::Opening();
  if (!opening.ok()) return mesh_.GiveUp(WithContext(opening.status(), "cannot split"));
  MUSTER_ASSIGN_OR_RETURN(
      const std::vector<SplitCard> cards,
      Exchange(SplitCard{color, key, mailbox ? mailbox->ticket() : Ticket(), opening->other_port}));
  std::vector<int> members = Positions(settings_->size());
  std::erase_if(members, [&](int position) {
    return cards[position].color != color && position != settings_->rank;
  });
  std::ranges::sort(members, {},
                    [&](int position) { return std::pair(cards[position].key, position); });

  auto settings = std::make_shared<Settings>(settings_->Among(members));
  settings->timeout = mesh_.timeout();
  const auto dialled = std::make_shared<Settings>(*settings);
  std::vector<Place> places;
  std::vector<Ticket> tickets;
  for (const int position : members) {
    std::string& address = dialled->addresses[places.size()];
    address = WithPort(address, cards[position].port);
    places.push_back(places_[position]);
    tickets.push_back(cards[position].ticket);
  }
  absl::StatusOr<std::shared_ptr<Cancellation>> abort = Cancellation::Create();
  if (!abort.ok()) return mesh_.GiveUp(abort.status());
  std::unique_ptr<Group> part(new Group(std::move(settings), *std::move(abort), port_, {}));
  part->id_ = Mix(Mix(id_, mesh_.call().number), static_cast<std::uint32_t>(color));
  part->FormTeams(std::move(places));
  if (members.size() > 1) {
    MUSTER_RETURN_IF_ERROR(OpenFirstLinks(
        *part, {.settings = dialled, .acceptor = opening->acceptor, .mailbox = std::move(mailbox)},
        tickets));
  }
  MUSTER_RETURN_IF_ERROR(Barrier(all_, Spreading()));

  // As after Connect(), so that calls are numbered alike.
  MUSTER_RETURN_IF_ERROR(part->mesh_.Begin({.operation = Operation::kConnect}, Spreading()));
  MUSTER_RETURN_IF_ERROR(part->mesh_.Finish());
  return part;
}

absl::Status Group::OpenFirstLinks(Group& part, LinkOpener::Options options,
                                   std::span<const Ticket> tickets) {
  absl::StatusOr<std::unique_ptr<LinkOpener>> opener = part.NewOpener(std::move(options), tickets);
  if (!opener.ok()) return mesh_.GiveUp(opener.status());
  const Settings& settings = part.settings();
  for (int position = 0; position < settings.size(); ++position) {
    if (AreNeighbours(settings.size(), settings.rank, position)) (*opener)->Want(position);
  }
  MUSTER_RETURN_IF_ERROR(mesh_.AwaitLinks(**opener));
  part.mesh_.roster().set_opener(*std::move(opener));
  if (IsFullMesh(settings.size())) part.mesh_.roster().set_opener(nullptr);
  return absl::OkStatus();
}

absl::Status Group::AllreducePerHost(const Reduction& reduction) {
  const bool widens = reduction.folding.widens();
  const Folding folding = widens ? reduction.folding.Widened() : reduction.folding;
  const std::size_t length = Tuning::kMostStaged / SizeOf(folding.type);
  for (std::size_t k = 0; k < PiecesPerChunk(reduction.count, 1, length); ++k) {
    const Chunk segment = PieceOf({.end = reduction.count}, length, k);
    std::byte* const output = reduction.Output(all_, segment).data();
    const std::size_t bytes = segment.size() * SizeOf(folding.type);
    std::byte* const values = widens ? widened_.Take(bytes) : output;
    if (widens) Widen(reduction.folding.type, output, values, segment.size());

    const Reduction within = Reduction::InPlace(folding.Partial(), segment.size(), values, 0);
    MUSTER_RETURN_IF_ERROR(Reduce(*host_, host_->Choose(within.AsTask(true)), within));
    if (leaders_) {
      const Reduction among = Reduction::InPlace(folding, segment.size(), values);
      MUSTER_RETURN_IF_ERROR(Reduce(*leaders_, leaders_->Choose(among.AsTask(true)), among));
      if (widens) Narrow(reduction.folding.type, values, output, segment.size());
    }
    const Bytes result = reduction.Output(all_, segment);
    MUSTER_RETURN_IF_ERROR(
        Broadcast(*host_, host_->Choose({Operation::kBroadcast, result.size()}), result, 0));
  }
  return absl::OkStatus();
}

}  // namespace muster
