#pragma once

#include <variant>

namespace muster {

template <typename... Kinds, typename Variant>
bool IsOneOf(const Variant& value) {
  return (std::holds_alternative<Kinds>(value) || ...);
}

// For std::visit(): one function out of several.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace muster
