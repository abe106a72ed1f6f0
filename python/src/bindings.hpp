#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include <nanobind/nanobind.h>

#include "spikeguard/options.hpp"
#include "spikeguard/verdict.hpp"

namespace spikeguard::python {

namespace nb = nanobind;

void bind_analysis(nb::module_& module);
void bind_detector(nb::module_& module);
void bind_guard(nb::module_& module);

/// Bytes that are not UTF-8, as in a file name, become `\xNN`.
nb::str to_text(std::string_view text);

/// The fields of `Event` in _verdict.py.
nb::dict event_fields(const Event& event);
nb::object to_verdict(const Verdict& verdict);

/// The defaults, then the options file, then the JSON object.
GuardOptions options_from(const std::optional<std::filesystem::path>& config,
                          std::string_view json);

}  // namespace spikeguard::python
