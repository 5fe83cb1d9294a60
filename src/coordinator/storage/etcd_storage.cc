#include "coordinator/storage/etcd_storage.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/ids.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"

namespace muster {
namespace {

constexpr std::array kFolders = {"/quorum/", "/store/"};
constexpr char kFormat = 1;
constexpr std::size_t kDigits = 16;
constexpr std::size_t kPieceBytes = std::size_t{512} << 10U;  // etcd takes 1.5 MiB at once.
constexpr int kPiecesPerRead = 64;
constexpr int kRenewalsPerLease = 5;
constexpr double kTrustedShare = 0.9;  // Of a lease, as this clock may run slower than etcd's.

class EtcdStorage final : public Storage {
 public:
  EtcdStorage(std::shared_ptr<etcd::Client> client, LeaderLease leader_lease)
      : client_(std::move(client)),
        leader_lease_(std::move(leader_lease)),
        sure_until_(leader_lease_.asked + leader_lease_.length * kTrustedShare),
        renewer_([this] { KeepRenewing(); }) {}
  EtcdStorage(const EtcdStorage&) = delete;
  EtcdStorage& operator=(const EtcdStorage&) = delete;

  ~EtcdStorage() override {
    End(absl::CancelledError("it has resigned")).IgnoreError();
    renewer_.join();
    client_->Revoke(leader_lease_.lease, MonotonicNow() + absl::Seconds(1));
  }

  absl::StatusOr<std::optional<std::string>> Read(Part part) override {
    if (part == Part::kOwner) return ReadOwner(*client_, leader_lease_.prefix, sure_until());
    Reading reading;
    etcd::Range range;
    range.set_key(Folder(part));
    range.set_end(Folder(part) + "\xff");
    range.set_limit(kPiecesPerRead);
    while (true) {
      MUSTER_RETURN_IF_ERROR(CheckLease());
      MUSTER_ASSIGN_OR_RETURN(const etcd::Found found, client_->Read(range, sure_until()));
      for (const etcd::Pair& pair : found.pairs()) {
        const absl::string_view name =
            absl::string_view(pair.key()).substr(std::min(pair.key().size(), Folder(part).size()));
        if (!Take(name, pair.value(), reading) && reading.malformed.empty()) {
          reading.malformed = pair.key();
          reading.malformed_edition = reading.place.edition;
        }
        range.set_key(pair.key() + '\0');
      }
      if (!found.more() || found.pairs().empty()) break;
    }
    if (!reading.malformed.empty()) {
      return absl::DataLossError(absl::StrCat(
          "cannot read ", NameOf(part), ": the key ", Quoted(reading.malformed),
          " is out of place, or has a later format; another job needs another --etcd-prefix"));
    }
    places_[Raw(part)].edition = reading.place.edition;
    return reading.sealed ? std::move(reading.bytes) : std::move(reading.last_whole);
  }

  absl::Status Replace(Part part, absl::string_view bytes) override {
    if (part == Part::kOwner) {
      etcd::Transaction write = Fence();
      etcd::Put& put = *write.add_then()->mutable_put();
      put.set_key(OwnerKey(leader_lease_.prefix));
      put.set_value(std::string(bytes));
      return Commit(write);
    }
    Place& place = places_[Raw(part)];
    place = {.edition = place.edition + 1};
    return Write(part, bytes, /*seals=*/true);
  }

  absl::Status Append(Part part, absl::string_view bytes) override {
    return Write(part, bytes, /*seals=*/false);
  }

  std::string NameOf(Part part) const override {
    return Quoted(part == Part::kOwner ? OwnerKey(leader_lease_.prefix) : Folder(part)) +
           " in etcd";
  }

  absl::Status CheckLease() const override {
    const std::lock_guard lock(mutex_);
    if (ended_.ok() && MonotonicNow() >= sure_until_) {
      ended_ = absl::UnavailableError("its lease has run out");
    }
    return ended_;
  }

  std::uint64_t term() const override { return static_cast<std::uint64_t>(leader_lease_.term); }

 private:
  // Of the next piece.
  struct Place {
    std::uint64_t edition = 0;
    std::uint64_t piece = 0;
  };

  struct Reading {
    Place place;
    std::string bytes;
    bool sealed = false;
    std::optional<std::string> last_whole;  // Of an earlier edition.
    std::string malformed;  // The first bad key, unless a later edition has been sealed.
    std::uint64_t malformed_edition = 0;
  };

  static std::string NameOf(const Place& place) {
    return absl::StrFormat("%016x/%016x", place.edition, place.piece);
  }

  static bool Take(absl::string_view name, absl::string_view value, Reading& reading) {
    std::uint64_t edition = 0;
    if (!absl::SimpleHexAtoi(name.substr(0, kDigits), &edition)) return false;
    if (edition != reading.place.edition) {
      if (reading.sealed) reading.last_whole = std::move(reading.bytes);
      reading.place = {edition};
      reading.bytes.clear();
      reading.sealed = false;
    }
    if (name != NameOf(reading.place) || value.size() < 2 || value[0] != kFormat) return false;
    ++reading.place.piece;
    reading.sealed |= value[1] != 0;
    if (reading.sealed && edition > reading.malformed_edition) reading.malformed.clear();
    absl::StrAppend(&reading.bytes, value.substr(2));
    return true;
  }

  std::string Folder(Part part) const { return leader_lease_.prefix + kFolders[Raw(part)]; }

  etcd::Transaction Fence() const {
    return etcd::IfStillHeld(LeaderKey(leader_lease_.prefix), leader_lease_.term,
                             leader_lease_.lease);
  }

  // A request that is delayed, and repeated meanwhile, puts the same value or deletes what is
  // outdated. It may bring back a piece of an outdated edition, which Read() passes over.
  absl::Status Write(Part part, absl::string_view bytes, bool seals) {
    Place& place = places_[Raw(part)];
    do {
      const absl::string_view piece = bytes.substr(0, kPieceBytes);
      bytes.remove_prefix(piece.size());
      const bool sealing = seals && bytes.empty();
      etcd::Transaction write = Fence();
      etcd::Put& put = *write.add_then()->mutable_put();
      put.set_key(Folder(part) + NameOf(place));
      put.set_value(absl::StrCat(std::string{kFormat, sealing ? '\1' : '\0'}, piece));
      if (sealing) {
        etcd::Range& outdated = *write.add_then()->mutable_erase();
        outdated.set_key(Folder(part));
        outdated.set_end(Folder(part) + NameOf(Place{place.edition}));
      }
      MUSTER_RETURN_IF_ERROR(Commit(write));
      ++place.piece;
    } while (!bytes.empty());
    return absl::OkStatus();
  }

  absl::Status Commit(const etcd::Transaction& write) {
    MUSTER_RETURN_IF_ERROR(CheckLease());
    const absl::StatusOr<etcd::Outcome> outcome = client_->Transact(write, sure_until());
    if (!outcome.ok()) return End(outcome.status());
    return outcome->held() ? absl::OkStatus() : End(absl::UnavailableError("it has been deposed"));
  }

  void KeepRenewing() {
    for (absl::Time asked = leader_lease_.asked;
         SleepUntil(asked + leader_lease_.length / kRenewalsPerLease);) {
      asked = MonotonicNow();
      absl::StatusOr<etcd::Lease> lease = client_->Renew(leader_lease_.lease, sure_until());
      if (lease.ok() && lease->seconds() <= 0)
        lease = absl::UnavailableError("its lease is revoked");
      if (!lease.ok()) return End(lease.status()).IgnoreError();
      // Someone may have deleted the key, and another leader have made it again.
      if (!Commit(Fence()).ok()) return;
      const std::lock_guard lock(mutex_);
      sure_until_ = asked + leader_lease_.length * kTrustedShare;
    }
  }

  // False if the lease is over.
  bool SleepUntil(absl::Time due) {
    for (std::unique_lock lock(mutex_); ended_.ok() && MonotonicNow() < due;) {
      WaitUntil(changed_, lock, due);
    }
    return CheckLease().ok();
  }

  absl::Time sure_until() const {
    const std::lock_guard lock(mutex_);
    return sure_until_;
  }

  absl::Status End(const absl::Status& why) {
    const std::lock_guard lock(mutex_);
    ended_.Update(why);
    changed_.notify_all();
    return ended_;
  }

  const std::shared_ptr<etcd::Client> client_;
  const LeaderLease leader_lease_;
  std::array<Place, kFolders.size()> places_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  absl::Time sure_until_;
  mutable absl::Status ended_;
  std::thread renewer_;
};

}  // namespace

absl::StatusOr<std::optional<std::string>> ReadOwner(etcd::Client& client,
                                                     const std::string& prefix,
                                                     absl::Time deadline) {
  etcd::Range range;
  range.set_key(OwnerKey(prefix));
  MUSTER_ASSIGN_OR_RETURN(const etcd::Found found, client.Read(range, deadline));
  if (found.pairs().empty()) return std::nullopt;
  return found.pairs(0).value();
}

std::shared_ptr<Storage> MakeEtcdStorage(std::shared_ptr<etcd::Client> client,
                                         LeaderLease leader_lease) {
  return std::make_shared<EtcdStorage>(std::move(client), std::move(leader_lease));
}

}  // namespace muster
