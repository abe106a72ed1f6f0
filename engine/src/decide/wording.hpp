#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "decide/rollback_plan.hpp"
#include "spikeguard/verdict.hpp"

// The sentences in which the user is told of a verdict.
namespace spikeguard {

/// What to do next about a trouble whose action is set. Empty where nothing is needed.
std::string advice_on(const Trouble& trouble, const History& history);
/// The same when the skip budget is spent.
std::string advice_on_giving_up(const Event& event);
/// The end of either, where these batches were excluded in vain.
std::string advice_to_include(std::span<const BatchRange> ranges);

/// All of a verdict with events, in one line. If `watched`, it says what would have been done.
std::string describe(const Verdict& verdict, bool watched);
/// What an action does, such as "the batch is skipped", or would do.
std::string what_is_done(Action action, bool watched);

/// An event that tells by itself all that its verdict says of it.
Event with_its_reason(Event event, const Verdict& verdict);
/// Such as "the learning rate is capped at 0.01".
std::string describe_cap(std::optional<double> cap);
/// Samples were dropped, from so many batches by now.
std::string describe_dropping(const RecoveryLine& line, std::int64_t batches);
/// Why the state is damaged, why nothing more is tried, and what was.
std::string describe_giving_up(std::string_view why, std::string_view why_not,
                               std::span<const RecoveryLine* const> returns,
                               std::string_view layer);

/// The `events` cell of metrics.csv.
std::string events_in_short(const Verdict& verdict, bool is_announced);
/// The same for a batch that is passed over because this event had it skipped.
std::string excluded_in_short(const Event& event);

}  // namespace spikeguard
