#pragma once

#include <cstddef>

/// The sizes past which a log is refused. docs/logs.md lists them.
namespace spikeguard::logs::limits {

inline constexpr std::size_t mebibyte = std::size_t{1} << 20;

inline constexpr std::size_t line_bytes = 4 * mebibyte;
inline constexpr std::size_t json_bytes = 1024 * mebibyte;
inline constexpr std::size_t json_depth = 64;
inline constexpr std::size_t event_bytes = 1024 * mebibyte;
inline constexpr std::size_t event_runs = 256;
inline constexpr std::size_t names = 100'000;
/// How far a log is read ahead to choose its columns.
inline constexpr std::size_t surveyed_values = 1'000'000;
/// A longer name is cut short, not refused.
inline constexpr std::size_t name_bytes = 512;

}  // namespace spikeguard::logs::limits
