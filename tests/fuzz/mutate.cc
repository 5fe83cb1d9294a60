#include <array>
#include <optional>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>

#include "fuzz/target.h"

namespace muster::fuzz {
namespace {

using Random = std::mt19937;

// Small, or next to a power of two that bounds some field, or the negative of either.
std::uint64_t EdgeNumber(Random& random) {
  constexpr std::array kBits = {7, 8, 10, 16, 20, 30, 31, 32, 40, 60, 62, 63};
  const std::uint64_t number =
      random() % 2 == 0 ? random() % 6
                        : (std::uint64_t{1} << kBits[random() % kBits.size()]) + random() % 3 - 1;
  return random() % 8 == 0 ? 0 - number : number;
}

void ChangeBytes(std::string& bytes, Random& random) {
  constexpr const char* kDigits = "0123456789";
  const std::size_t at = random() % (bytes.size() + 1);
  const std::size_t width = std::size_t{1} << (random() % 4);
  const std::size_t digits = std::min(bytes.find_first_of(kDigits, at), bytes.size());
  switch (random() % 6) {
    case 0:
      bytes.replace(at, 1, 1, static_cast<char>(random()));
      break;
    case 1:
      bytes.insert(at, random() % 8 == 0 ? 1025 : width, static_cast<char>(random()));
      break;
    case 2:
      bytes.erase(at, random() % 4 == 0 ? bytes.size() : width);
      break;
    case 3:
      bytes.replace(at, width, LittleEndian(EdgeNumber(random), width));
      break;
    default:
      bytes.replace(digits, bytes.find_first_not_of(kDigits, digits) - digits,
                    absl::StrCat(static_cast<std::int64_t>(EdgeNumber(random))));
  }
}

// Of a protobuf message of any type.
struct Field {
  enum Type : std::uint8_t { kVarint = 0, kFixed64 = 1, kCounted = 2 };

  std::uint64_t tag = 0;
  std::uint64_t number = 0;
  std::string bytes;

  std::uint64_t type() const { return tag % 8; }
};

std::optional<std::uint64_t> TakeVarint(absl::string_view& bytes) {
  std::uint64_t number = 0;
  for (unsigned shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<std::uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    number |= std::uint64_t{byte % 128U} << shift;
    if (byte < 128) return number;
  }
  return std::nullopt;
}

void PutVarint(std::uint64_t number, std::string& bytes) {
  for (; number >= 128; number /= 128) bytes += static_cast<char>(128 + number % 128);
  bytes += static_cast<char>(number);
}

std::optional<std::vector<Field>> FieldsOf(absl::string_view bytes) {
  std::vector<Field> fields;
  while (!bytes.empty()) {
    Field field = {.tag = TakeVarint(bytes).value_or(0)};
    const std::optional<std::uint64_t> number =
        field.type() == Field::kFixed64 ? 8 : TakeVarint(bytes);
    if (field.tag < 8 || field.type() > Field::kCounted || !number) return std::nullopt;
    field.number = *number;
    if (field.type() != Field::kVarint) {
      if (*number > bytes.size()) return std::nullopt;
      field.bytes = std::string(bytes.substr(0, *number));
      bytes.remove_prefix(*number);
    }
    fields.push_back(std::move(field));
  }
  return fields;
}

// Keeps the lengths of the enclosing messages right, which a change of bytes seldom does.
void ChangeMessage(std::string& bytes, Random& random) {
  std::optional<std::vector<Field>> fields = FieldsOf(bytes);
  if (!fields) return ChangeBytes(bytes, random);
  const bool adds = fields->empty() || random() % 4 == 0;
  if (adds) fields->push_back({.tag = 8 * (1 + random() % 16) + random() % 3});
  const auto field = fields->end() - 1 - static_cast<int>(adds ? 0 : random() % fields->size());
  if (!adds && random() % 8 == 0) {
    random() % 2 == 0 ? fields->erase(field) : fields->insert(field, Field(*field));
  } else if (field->type() == Field::kCounted) {
    if (!adds) ChangeMessage(field->bytes, random);
  } else {
    field->number = EdgeNumber(random);
    field->bytes = LittleEndian(field->number);
  }
  bytes.clear();
  for (const Field& each : *fields) {
    PutVarint(each.tag, bytes);
    if (each.type() == Field::kVarint) PutVarint(each.number, bytes);
    if (each.type() == Field::kCounted) PutVarint(each.bytes.size(), bytes);
    if (each.type() != Field::kVarint) bytes += each.bytes;
  }
}

}  // namespace

void Mutate(Input& input, Random& random) {
  const auto piece = input.begin() + static_cast<int>(random() % input.size());
  const auto place = input.begin() + 1 + static_cast<int>(random() % input.size());
  switch (random() % 12) {
    case 0:
      if (piece != input.begin()) input.erase(piece);
      break;
    case 1:
      input.insert(place, Piece(*piece));
      break;
    case 2:
      if (piece != input.begin()) piece->kind = static_cast<std::uint8_t>(random() % 32);
      break;
    case 3:
      piece->option ^= 1U << (random() % 8);
      break;
    case 4:
      ChangeBytes(piece->body, random);
      break;
    default:
      ChangeMessage(piece->body, random);
  }
}

}  // namespace muster::fuzz
