#pragma once

#include <optional>
#include <set>

#include "logs/choice.hpp"

namespace spikeguard::logs {

/// Tells a console log's training lines from the summaries, settings and prose between them.
class LineFilter {
 public:
  /// With `follow_stages`, a later stage of the run may call its loss by another name.
  LineFilter(const Choice& choice, const Survey& survey, bool follow_stages, Context& context);

  /// Whether the record counts. A later stage's names are changed to the chosen ones.
  bool accept(Record& record);

 private:
  bool accompanied(const Record& record) const;
  bool looks_usual(const Record& record, bool has_step) const;
  bool accept_as_stage(Record& record);

  const Choice& choice_;
  Context& context_;
  bool follow_stages_;
  bool others_stand_apart_ = false;
  /// Losses that are printed between the training lines, and so belong to the same stage.
  std::set<NameId> bystanders_;
  /// What the training lines print beside the loss. Without a step, only that marks them.
  std::set<NameId> companions_;
  std::optional<NameId> stage_loss_;
  std::optional<double> last_step_;
};

}  // namespace spikeguard::logs
