#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/time/time.h>

#include "base/option_tables.h"
#include "call.h"
#include "muster/listener.h"

namespace muster::python {

// Reads the options that the Python layer gathers in a dict. Durations are seconds, enumerations
// are their numbers, and None leaves a field as it is.
class OptionReader {
 public:
  explicit OptionReader(nb::dict options) : options_(std::move(options)) {}

  template <typename T>
  const OptionReader& operator()(const char* name, T& field) const {
    const nb::object value = options_[name];
    if (!value.is_none() && !Convert(value, field)) {
      Raise(absl::InvalidArgumentError(
          absl::StrFormat("%s cannot be %s", name, BytesOfText(nb::repr(value)))));
    }
    return *this;
  }

 private:
  template <typename T>
  static bool Convert(nb::handle value, T& field) {
    if constexpr (std::is_enum_v<T>) {
      field = T{nb::cast<std::underlying_type_t<T>>(value)};
      return true;
    } else {
      return nb::try_cast(value, field);
    }
  }

  template <typename T>
  static bool Convert(nb::handle value, std::optional<T>& field) {
    return Convert(value, field.emplace());
  }

  static bool Convert(nb::handle value, absl::Duration& field) {
    field = absl::Seconds(nb::cast<double>(value));
    return true;
  }

  static bool Convert(nb::handle value, Listener::Options& field) {
    const OptionReader read(nb::cast<nb::dict>(value));
    read("host", field.host)("port", field.port);
    read("advertised_host", field.advertised_host)("advertised_port", field.advertised_port);
    return true;
  }

  nb::dict options_;
};

// For a table of base/option_tables.h, where `read` is an OptionReader and `options` the struct.
#define MUSTER_READ_OPTION(name) read(#name, options.name)

}  // namespace muster::python
