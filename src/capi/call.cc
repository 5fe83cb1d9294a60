#include "capi/call.h"

#include <atomic>
#include <exception>
#include <new>
#include <string_view>

#include <absl/strings/str_cat.h>

#include "base/huge_pages.h"
#include "base/release.h"
#include "muster/interrupt.h"
#include "muster/logging.h"
#include "muster/replica.h"

namespace muster::capi {
namespace {

thread_local std::string last_message;
thread_local int last_rank = -1;

std::atomic<int (*)()> interrupt_check = nullptr;
std::atomic<void (*)(int, const char*)> log_sink = nullptr;

void ForwardLine(LogLevel level, std::string_view line) {
  if (auto* const sink = log_sink.load()) sink(static_cast<int>(level), std::string(line).c_str());
}

}  // namespace

absl::Status RunInterruptibly(absl::FunctionRef<absl::Status()> body) {
  try {
    int (*const interrupted)() = interrupt_check.load();
    if (interrupted == nullptr) return body();
    const InterruptScope scope([interrupted] { return interrupted() != 0; });
    return body();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

muster_code CodeOf(const absl::Status& status) {
  if (IsJobFinished(status)) return MUSTER_JOB_FINISHED;
  if (IsLeft(status)) return MUSTER_LEFT;
  return IsInterrupted(status) ? MUSTER_INTERRUPTED : static_cast<muster_code>(status.code());
}

absl::Status CheckNotNull(bool given, const char* name) {
  return given ? absl::OkStatus() : absl::InvalidArgumentError(absl::StrCat(name, " is NULL"));
}

absl::Status CheckNotInherited(std::uint32_t generation) {
  if (generation == ForkGeneration()) return absl::OkStatus();
  return absl::FailedPreconditionError("this object belongs to the process that forked this one");
}

muster_code Run(absl::FunctionRef<absl::Status()> body) {
  const absl::Status status = RunInterruptibly(body);
  if (status.ok()) return MUSTER_OK;
  last_message = std::string(status.message());
  last_rank = BlamedRank(status).value_or(-1);
  return CodeOf(status);
}

}  // namespace muster::capi

namespace capi = muster::capi;

const char* muster_version() { return muster::Release(); }

const char* muster_error_message() { return capi::last_message.c_str(); }

int32_t muster_error_rank() { return capi::last_rank; }

void muster_set_interrupt_check(int (*interrupted)()) { capi::interrupt_check = interrupted; }

void muster_set_log_sink(void (*sink)(int level, const char* line)) {
  capi::log_sink = sink;
  muster::SetLogSink(sink != nullptr ? capi::ForwardLine : nullptr);
}

size_t muster_list_count(const muster_list* list) {
  return list != nullptr ? list->object.size() : 0;
}

const char* muster_list_item(const muster_list* list, size_t index, size_t* size) {
  const std::string* item = index < muster_list_count(list) ? &list->object[index] : nullptr;
  if (size != nullptr) *size = item != nullptr ? item->size() : 0;
  return item != nullptr ? item->c_str() : nullptr;
}

void muster_list_free(muster_list* list) {
  if (list == nullptr) return;
  for (std::string& item : list->object) muster::KeepForReuse(std::move(item));
  delete list;
}
