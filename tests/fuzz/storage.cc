// What a coordinator reads when it starts: the quorum's record, the journal, and etcd's keys.
#include <algorithm>
#include <map>
#include <mutex>

#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "base/time.h"
#include "coordinator/server/port.h"
#include "coordinator/storage/etcd_client.h"
#include "coordinator/storage/etcd_storage.h"
#include "coordinator/storage/journal.h"
#include "coordinator/storage/quorum_record.h"
#include "fuzz/wire.h"
#include "net/socket.h"
#include "rpc/codec/quorum_codec.h"
#include "rpc/codec/record_codec.h"
#include "rpc/grpc/service.h"

namespace muster::fuzz {
namespace {

// With the first four, the first piece is what was stored, and the others are then sent to the
// restored machine as in the target "wire". A bare one is a message that the target wraps and
// seals.
enum Kind : std::uint8_t { kQuorum, kBareQuorum, kJournal, kBareRecord, kFrames, kEtcd, kKinds };

class Memory final : public Storage {
 public:
  explicit Memory(std::string content = "") : bytes(std::move(content)) {}

  absl::StatusOr<std::optional<std::string>> Read(Part /*part*/) override { return bytes; }
  absl::Status Replace(Part part, absl::string_view content) override {
    bytes.clear();
    return Append(part, content);
  }
  absl::Status Append(Part /*part*/, absl::string_view content) override {
    bytes.append(content.data(), content.size());
    return absl::OkStatus();
  }
  std::string NameOf(Part /*part*/) const override { return "the file"; }

  std::string bytes;
};

bool IsDamage(const absl::Status& status) {
  RequirePrintable(status);
  Require(status.ok() || absl::IsDataLoss(status), status.message());
  return !status.ok();
}

std::string SealQuorum(const std::string& state) {
  const std::string bytes = "\1muster-quorum\n" + state;
  const std::string sum = LittleEndian(XXH3_64bits(bytes.data(), bytes.size()));
  return bytes + std::string(sum.rbegin(), sum.rend());
}

std::string SealJournal(std::span<const Piece> frames) {
  std::string bytes = "\1muster-store\n";
  for (const Piece& frame : frames) {
    const std::string& content = frame.body;
    const std::string head =
        LittleEndian(content.size()) + LittleEndian(XXH3_64bits(content.data(), content.size()));
    const std::uint64_t sum = XXH3_64bits_withSeed(head.data(), head.size(), bytes.size());
    bytes.append(head).append(LittleEndian(sum + frame.option % 2)).append(content);
  }
  return bytes;
}

bool RestoreQuorum(const std::string& bytes, const Input& input) {
  Memory file(bytes);
  const absl::StatusOr<std::optional<DurableState>> state = LoadQuorum(file);
  if (IsDamage(state.status())) return false;
  RequireOk(StoreQuorum(file, **state));
  Require(LoadQuorum(file) == state, "a record changed when it was stored again");
  return ToCoordinator(input, *state);
}

bool RestoreStore(const std::string& bytes, const Input& input) {
  std::vector<store::Record> records;
  const absl::Status status =
      Journal(std::make_shared<Memory>(bytes)).Replay([&records](const store::Record& record) {
        records.push_back(record);
      });
  return !IsDamage(status) && ToStore(input, records);
}

// Answers etcd's Range on a port of its own, to a leader whose lease outlasts any run.
class Etcd {
 public:
  using Keys = std::map<std::string, std::string>;

  Etcd() {
    UniqueFd listener = ListenTcp({.host = "127.0.0.1"}).value();
    const std::vector<HostPort> members = {LocalAddress(listener.get())->host_port()};
    const auto service = std::make_shared<RpcService>();
    service->AddMethod(
        {.path = "/etcdserverpb.KV/Range", .handle = std::bind_front(&Etcd::Range, this)});
    port_ = Port::Open(std::move(listener), {.max_message_bytes = 1 << 20}, {{service}}).value();
    storage_ =
        MakeEtcdStorage(std::make_shared<etcd::Client>(members, std::nullopt, absl::Minutes(1)),
                        {.prefix = "/m", .length = absl::Hours(1e6), .asked = MonotonicNow()});
  }

  absl::StatusOr<std::optional<std::string>> Read(const Keys& keys, int page) {
    std::unique_lock lock(mutex_);
    keys_ = keys;
    page_ = page;
    lock.unlock();
    return storage_->Read(Storage::Part::kJournal);
  }

 private:
  absl::Status Range(const ServerCallPtr& call, absl::string_view request) {
    etcd::Range range;
    Require(range.ParseFromString(std::string(request)), "a request to etcd is malformed");
    const std::lock_guard lock(mutex_);
    etcd::Found found;
    for (const auto& [key, value] : keys_) {
      if (key < range.key() || key >= range.end()) continue;
      found.set_more(found.pairs_size() == page_);
      if (found.more()) break;
      etcd::Pair& pair = *found.add_pairs();
      pair.set_key(key);
      pair.set_value(value);
    }
    call->Finish(absl::Cord(found.SerializeAsString()));
    return absl::OkStatus();
  }

  std::mutex mutex_;
  Keys keys_;
  int page_ = 1;
  std::unique_ptr<Port> port_;
  std::shared_ptr<Storage> storage_;
};

// Each later piece is a value. Its option has the edition and the place in it, unless its kind is
// odd: then the first piece's body is its name.
bool ReadEtcd(const Input& input) {
  static auto* const etcd = new Etcd;
  Etcd::Keys keys;
  for (const auto& [kind, option, value] : std::span(input).subspan(1)) {
    const std::string name = absl::StrFormat("%016x/%016x", option / 16, option % 16);
    keys["/m/store/" + (kind % 2 == 0 ? name : input[0].body)] = value;
  }
  const absl::StatusOr<std::optional<std::string>> bytes = etcd->Read(keys, 64);
  Require(etcd->Read(keys, 2 + input[0].option % 8) == bytes, "what is read depends on the paging");
  return !IsDamage(bytes.status()) && bytes->has_value();
}

bool Run(const Input& input) {
  const std::string& stored = input[0].body;
  switch (input[0].kind % kKinds) {
    case kQuorum:
      return RestoreQuorum(stored, input);
    case kBareQuorum:
      return RestoreQuorum(SealQuorum(stored), input);
    case kJournal:
      return RestoreStore(stored, input);
    case kBareRecord:
      return RestoreStore(SealJournal(Input{{.body = LittleEndian(stored.size()) + stored}}),
                          input);
    case kFrames:
      return RestoreStore(SealJournal(std::span(input).subspan(1)), {input[0]});
    default:
      return ReadEtcd(input);
  }
}

Input After(Input messages, Kind kind, std::string stored) {
  messages[0] = {kind, messages[0].option, std::move(stored)};
  return messages;
}

std::vector<Input> Seeds() {
  const DurableState state = {.expected_replicas = 2,
                              .quorum = QuorumHeader{QuorumId{1}, 1, {.origin = 1}, 10},
                              .members = {{ReplicaId{0}, Incarnation{1}, LaunchId{1}, 1},
                                          {ReplicaId{1}, Incarnation{2}, LaunchId{2}, 2}}};
  const store::RankInfo rank = {0, store::RankState::kConnected, Incarnation{1}};
  const store::Record record = {
      .identity = 1,
      .job = store::Record::Job{2},
      .replaced = {Incarnation{9}},
      .ranks = {{rank, absl::Seconds(5)}},
      .barriers = {{"b", std::vector{0, 1}, 1, {}, {{0, absl::AbortedError("why")}}}},
      .erased = store::Delete{"x"},
      .written = {{"a/b", std::make_shared<const std::string>("1")}},
      .receipts = {{{0, Incarnation{1}},
                    {3, 1},
                    1,
                    std::make_shared<std::vector<store::RankInfo>>(1, rank)}}};
  Memory quorum;
  RequireOk(StoreQuorum(quorum, state));
  const auto file = std::make_shared<Memory>();
  Journal journal(file);
  RequireOk(journal.Rewrite({record}));
  RequireOk(journal.Append({record}));
  const std::string bare = SerializeRecord(record);
  const Piece frame = {.body = LittleEndian(bare.size()) + bare};
  const std::string last = "\1\1";
  const std::string other("\1\0", 2);
  return {After(TrainingSeeds()[0], kQuorum, quorum.bytes),
          After(TrainingSeeds()[0], kBareQuorum, SerializeState(state)),
          After(StoreSeeds()[0], kJournal, file->bytes),
          After(StoreSeeds()[0], kBareRecord, bare),
          {{kFrames}, frame, frame},
          {{kEtcd, 0, "0000000000000003/0000000000000000"},
           {0, 0x10, last + "old"},
           {0, 0x20, other + "ne"},
           {0, 0x21, last + "w"},
           {0, 0x22, other + "er"},
           {1, 0, other}}};
}

}  // namespace

Target StorageTarget() { return {"storage", Seeds, Run}; }

}  // namespace muster::fuzz
