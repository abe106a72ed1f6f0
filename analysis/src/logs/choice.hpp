#pragma once

#include <optional>
#include <vector>

#include "analysis/log_reader.hpp"
#include "logs/recognise.hpp"
#include "logs/survey.hpp"

namespace spikeguard::logs {

/// The names whose values make the rows.
struct Choice {
  std::optional<NameId> loss;
  std::optional<NameId> grad_norm;
  std::vector<NameId> signals;
  std::optional<NameId> step;
  std::optional<NameId> epoch;
  std::optional<NameId> rank;
  /// In console output, how the lines with the training loss are built.
  std::optional<LineShape> shape;
  /// What the user is told, and gets from `LogReader::columns`.
  Columns columns;

  /// The loss, the gradient norm, then the signals.
  std::vector<std::optional<NameId>> values() const;
  /// The first of them that there is.
  NameId lead() const { return loss ? *loss : grad_norm ? *grad_norm : signals.front(); }
};

/// Throws InputError where there is nothing to choose, or several things.
Choice choose_columns(const Survey& survey, Format format, const ReadOptions& options,
                      Context& context);

/// "loss/rank3".
std::string rank_column(const std::string& signal, int rank);

}  // namespace spikeguard::logs
