// Alone in its file, as the header is slow to compile.
#include <nlohmann/json.hpp>

#include "fuzz/target.h"

namespace muster::fuzz {

bool IsJson(const std::string& text) { return nlohmann::json::accept(text); }

}  // namespace muster::fuzz
