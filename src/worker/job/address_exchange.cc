#include "worker/job/address_exchange.h"

#include <algorithm>
#include <set>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "worker/bootstrap/retry_deadline.h"

namespace muster {
namespace {

constexpr const char* kLatestRound = "round";
constexpr const char* kOffers = "offers";

std::string OpenKey(std::int64_t round) { return absl::StrCat("open/", round); }
std::string BookKey(std::int64_t round) { return absl::StrCat("book/", round); }
std::string StaleKey(std::int64_t round) { return absl::StrCat("stale/", round); }
std::string OfferKey(std::int64_t round, int rank) {
  return absl::StrCat(kOffers, "/", round, "/", rank);
}

// An offer is "NONCE ADDRESS", and a book has one on each line.
class Exchange {
 public:
  Exchange(const Store& store, int rank, int world_size, const std::string& address,
           absl::Duration timeout, std::int64_t last_round)
      : store_(store),
        rank_(rank),
        world_size_(world_size),
        offer_(absl::StrCat(RandomId(), " ", address)),
        retry_(timeout),
        last_round_(last_round) {}

  absl::StatusOr<AddressBook> Run() {
    MUSTER_ASSIGN_OR_RETURN(round_, store_.Add(kLatestRound, 0));
    const absl::StatusOr<std::vector<std::string>> offers = rank_ == 0 ? Collect() : Offer();
    if (absl::IsDeadlineExceeded(offers.status())) return NameTheMissing(offers.status());
    MUSTER_RETURN_IF_ERROR(offers.status());

    AddressBook book = {.round = round_};
    for (const std::string& offer : *offers) {
      std::pair<std::string, std::string> parts = absl::StrSplit(offer, absl::MaxSplits(' ', 1));
      std::uint64_t nonce = 0;
      if (!absl::SimpleAtoi(parts.first, &nonce)) {
        return absl::DataLossError(absl::StrCat("the store has ", Quoted(offer), " as an address"));
      }
      book.generation += nonce;
      book.addresses.push_back(std::move(parts.second));
    }
    return book;
  }

 private:
  absl::StatusOr<std::vector<std::string>> Collect() {
    MUSTER_RETURN_IF_ERROR(MarkStale());
    ++round_;
    MUSTER_RETURN_IF_ERROR(store_.Delete(kOffers));
    // An empty book sends on whoever waits in a round that was given up.
    MUSTER_RETURN_IF_ERROR(store_.SetMany({{kLatestRound, absl::StrCat(round_)},
                                           {BookKey(round_ - 1), ""},
                                           {OpenKey(round_), ""},
                                           {OfferKey(round_, 0), offer_}}));
    std::vector<std::string> keys;
    keys.reserve(world_size_);
    for (int rank = 0; rank < world_size_; ++rank) keys.push_back(OfferKey(round_, rank));
    MUSTER_ASSIGN_OR_RETURN(std::vector<std::string> offers, store_.GetMany(keys, Left()));
    MUSTER_RETURN_IF_ERROR(store_.Set(BookKey(round_), absl::StrJoin(offers, "\n")));
    return offers;
  }

  absl::StatusOr<std::vector<std::string>> Offer() {
    for (round_ = std::max<std::int64_t>(round_, 1);; ++round_) {
      MUSTER_RETURN_IF_ERROR(store_.Get(OpenKey(round_), Left()).status());
      MUSTER_RETURN_IF_ERROR(store_.Set(OfferKey(round_, rank_), offer_));
      MUSTER_ASSIGN_OR_RETURN(const std::string book, store_.Get(BookKey(round_), Left()));
      std::vector<std::string> offers = absl::StrSplit(book, '\n');
      if (std::ssize(offers) == world_size_ && offers[rank_] == offer_) return offers;
      MUSTER_RETURN_IF_ERROR(MarkStale());
    }
  }

  // A round that this process had no part in may have its predecessor's address.
  absl::Status MarkStale() const {
    return round_ == last_round_ ? absl::OkStatus() : store_.Set(StaleKey(round_), "");
  }

  absl::Duration Left() const { return std::max(retry_.left(), absl::Milliseconds(1)); }

  absl::Status NameTheMissing(const absl::Status& timeout) const {
    const auto entries = store_.List(absl::StrCat(kOffers, "/", round_));
    if (!entries.ok()) return timeout;
    std::set<std::string> keys;
    for (const auto& [key, offer] : *entries) keys.insert(key);
    std::vector<ReplicaId> missing;
    for (int rank = 0; rank < world_size_; ++rank) {
      if (!keys.contains(OfferKey(round_, rank))) missing.push_back(ReplicaId{rank});
    }
    // The others cannot come before rank 0, and if they all have, it has given up.
    if (missing.empty() || missing.front() == ReplicaId{0}) missing = {ReplicaId{0}};
    return absl::DeadlineExceededError(
        absl::StrFormat("%s did not ask for one within %s; every rank must", HumanRanks(missing),
                        HumanDuration(retry_.timeout())));
  }

  const Store& store_;
  const int rank_;
  const int world_size_;
  const std::string offer_;
  const RetryDeadline retry_;
  const std::int64_t last_round_;
  std::int64_t round_ = 0;
};

}  // namespace

absl::StatusOr<AddressBook> ExchangeAddresses(const Store& store, int rank, int world_size,
                                              const std::string& address, absl::Duration timeout,
                                              std::int64_t last_round) {
  return Exchange(store, rank, world_size, address, timeout, last_round).Run();
}

bool IsStale(const Store& store, const AddressBook& book) {
  return store.TryGet(StaleKey(book.round)).value_or(std::nullopt).has_value();
}

}  // namespace muster
