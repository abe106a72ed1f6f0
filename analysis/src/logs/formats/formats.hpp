#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "logs/formats/table_layout.hpp"
#include "logs/input.hpp"
#include "logs/record.hpp"

namespace spikeguard::logs {

std::unique_ptr<Source> read_table(std::unique_ptr<Input> input, TableLayout layout,
                                   Context& context);
std::unique_ptr<Source> read_json_lines(std::unique_ptr<Input> input, Context& context);
std::unique_ptr<Source> read_json_document(std::unique_ptr<Input> input, Context& context);
std::unique_ptr<Source> read_console(std::unique_ptr<Input> input, Context& context);
std::unique_ptr<Source> read_pattern(std::unique_ptr<Input> input, const std::string& pattern,
                                     Context& context);
std::unique_ptr<Source> read_event_file(std::unique_ptr<Input> input, Context& context);
std::unique_ptr<Source> read_event_folder(const std::filesystem::path& folder, Context& context);

/// How many of these lines have a named training loss.
std::size_t count_console_losses(const std::vector<std::string>& lines);
bool starts_event_file(std::string_view bytes);
/// TensorBoard's files in a folder and below it, sorted.
std::vector<std::filesystem::path> find_event_files(const std::filesystem::path& folder);

}  // namespace spikeguard::logs
