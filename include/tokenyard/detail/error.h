// Every layer words its errors this way. It is private, and may change in any release.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace tokenyard::detail {

using Shape = std::span<const int64_t>;

inline void append(std::string& text, std::string_view part) { text += part; }
inline void append(std::string& text, int64_t part) { text += std::to_string(part); }

inline void append(std::string& text, Shape shape) {
  text += '[';
  for (size_t i = 0; i < shape.size(); ++i) text += (i > 0 ? ", " : "") + std::to_string(shape[i]);
  text += ']';
}

/// This gives "op: " and then the parts, which are text, integers or shapes.
template <class... Parts>
std::string message(std::string_view op, const Parts&... parts) {
  std::string text(op);
  text += ": ";
  (append(text, parts), ...);
  return text;
}

}  // namespace tokenyard::detail
