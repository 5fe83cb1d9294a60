#include "coordinator/storage/ownership.h"

#include <cstddef>
#include <optional>
#include <span>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <openssl/evp.h>

#include "base/random.h"
#include "base/status.h"
#include "coordinator/storage/checksummed_record.h"
#include "coordinator/storage/journal.h"
#include "coordinator/storage/quorum_record.h"

namespace muster {
namespace {

constexpr absl::string_view kMagic = "muster-owner\n";

enum Field : std::uint8_t { kSalt, kToken, kAllocation, kFields };
constexpr std::size_t kFieldBytes = 16;

absl::string_view FieldOf(absl::string_view content, Field field) {
  return content.substr(field * kFieldBytes, kFieldBytes);
}

// Salted and slow, so that whoever reads the state cannot cheaply try tokens against it.
absl::StatusOr<std::string> Digest(const std::string& secret, absl::string_view salt) {
  std::string digest(kFieldBytes, '\0');
  if (EVP_PBE_scrypt(secret.data(), secret.size(),
                     reinterpret_cast<const unsigned char*>(salt.data()), salt.size(), /*N=*/16'384,
                     /*r=*/8, /*p=*/1, /*maxmem=*/0,
                     reinterpret_cast<unsigned char*>(digest.data()), digest.size()) != 1) {
    return absl::FailedPreconditionError(
        "OpenSSL cannot compute scrypt; it needs 16 MiB, and its default provider");
  }
  return digest;
}

}  // namespace

absl::Status Ownership::Derive(absl::string_view salt) {
  if (!own_.empty() && FieldOf(own_, kSalt) == salt) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const std::string token, Digest(options_.token, salt));
  std::string allocation(kFieldBytes, '\0');
  if (!options_.allocation.empty()) {
    MUSTER_ASSIGN_OR_RETURN(allocation, Digest(options_.allocation, salt));
  }
  own_ = absl::StrCat(salt, token, allocation);
  return absl::OkStatus();
}

absl::StatusOr<Ownership::Match> Ownership::Compare(const std::string& record) {
  absl::StatusOr<absl::string_view> content = UnpackRecord(kMagic, record);
  if (content.ok() && content->size() != kFields * kFieldBytes) {
    content = absl::DataLossError("it is malformed");
  }
  if (!content.ok()) {
    return absl::DataLossError(absl::StrFormat(
        "cannot read %s: %s. If it is deleted, %s goes to the next job that opens it",
        options_.record, content.status().message(), options_.place));
  }
  MUSTER_RETURN_IF_ERROR(Derive(FieldOf(*content, kSalt)));
  const auto shares = [&](Field field) { return FieldOf(*content, field) == FieldOf(own_, field); };
  if (shares(kToken)) return options_.token.empty() ? Match::kUnproven : Match::kSame;
  if (!options_.allocation.empty() && shares(kAllocation)) return Match::kUnproven;
  return absl::AlreadyExistsError(
      absl::StrFormat("%s belongs to another job, with another token; give this job its own %s. To "
                      "resume that job, set MUSTER_TOKEN as it was, or delete %s",
                      options_.place, options_.flag, options_.record));
}

absl::Status Ownership::Claim(const std::shared_ptr<Storage>& storage, bool seen_alive) {
  MUSTER_ASSIGN_OR_RETURN(const std::optional<std::string> record,
                          storage->Read(Storage::Part::kOwner));
  if (record) {
    MUSTER_ASSIGN_OR_RETURN(const Match match, Compare(*record));
    if (match == Match::kUnproven && !seen_alive) {
      MUSTER_ASSIGN_OR_RETURN(const std::optional<DurableState> job, LoadQuorum(*storage));
      if (job && (job->final_version || !job->failure.ok())) {
        return absl::AlreadyExistsError(
            absl::StrFormat("%s belongs to a job that has ended, and without MUSTER_TOKEN this one "
                            "cannot be told from it; give this job its own %s",
                            options_.place, options_.flag));
      }
    }
  } else {
    // What this release cannot read is left as it is.
    MUSTER_RETURN_IF_ERROR(LoadQuorum(*storage).status());
    MUSTER_RETURN_IF_ERROR(Journal(storage).Replay([](const store::Record& /*record*/) {}));
    std::string salt(kFieldBytes, '\0');
    FillRandom(std::as_writable_bytes(std::span(salt)));
    MUSTER_RETURN_IF_ERROR(Derive(salt));
  }
  const std::string own = PackRecord(kMagic, own_);
  return own == record ? absl::OkStatus() : storage->Replace(Storage::Part::kOwner, own);
}

}  // namespace muster
