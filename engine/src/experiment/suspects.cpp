#include "experiment/suspects.hpp"

#include <algorithm>
#include <cmath>

namespace spikeguard {
namespace {

// Other weights need not find a broken sample just as absurd.
constexpr double leeway = 10;

bool exceeds(double loss, double limit) { return !(std::abs(loss) <= limit); }

bool any_exceeds(const detail::Losses& losses, double limit) {
  return std::ranges::any_of(losses, [&](double loss) { return exceeds(loss, limit); });
}

// In a second try, the sound sample comes first unless that would leave a suspect where it was.
bool sound_one_leads(const Suspects::Group& group) { return group.places.front() != 1; }

}  // namespace

double Suspects::surely_sound(double limit) { return limit / leeway; }

// The limit was learnt from means, and a single sample lies further out than those.
double Suspects::limit_for_mean(std::int64_t count, std::int64_t size) const {
  if (size <= 1) return limit_;
  const double factor = std::sqrt(static_cast<double>(size)) / static_cast<double>(count);
  return std::min(limit_ * std::max(factor, 1 / leeway), std::numeric_limits<double>::max());
}

Suspects::Suspects(const Trials& trials, double limit) : trials_(trials), limit_(limit) {
  for (std::size_t part = 0; part < trials.plan().size(); ++part) {
    const detail::Losses& losses = trials.pass().losses[part];
    const bool is_mean = losses.size() == 1;
    if (!any_exceeds(losses, is_mean ? limit / leeway : limit)) continue;
    Group group{part,
                is_mean ? trials.batch().size(trials.plan()[part].micro_batch) : std::ssize(losses),
                {}};
    for (std::int64_t place = 0; place < std::ssize(losses); ++place) {
      const double loss = losses[place];
      if (!exceeds(loss, is_mean ? limit_for_mean(group.size, group.size) : limit)) continue;
      group.places.push_back(place);
      has_non_finite_ = has_non_finite_ || !std::isfinite(loss);
      if (std::isfinite(worst_) && exceeds(loss, std::abs(worst_))) worst_ = loss;
    }
    if (group.places.empty()) continue;
    if (group.places.size() == losses.size()) group.places.clear();
    groups_.push_back(std::move(group));
  }
}

Plan Suspects::for_a_second_try() const {
  Plan plan = trials_.plan();
  for (const Group& group : groups_) {
    if (group.places.empty()) continue;
    std::int64_t sound = 0;
    while (std::ranges::binary_search(group.places, sound)) ++sound;
    std::vector<std::int64_t>& places = plan[group.part].places = group.places;
    places.insert(sound_one_leads(group) ? places.begin() : places.end(), sound);
  }
  return plan;
}

bool Suspects::are_confirmed_by(const std::vector<detail::Losses>& losses) const {
  return std::ranges::all_of(groups_, [&](const Group& group) {
    detail::Losses own = losses[group.part];
    if (group.places.empty()) {
      return any_exceeds(
          own, (own.size() == 1 ? limit_for_mean(group.size, group.size) : limit_) / leeway);
    }
    if (own.size() != group.places.size() + 1) return false;
    const auto sound = sound_one_leads(group) ? own.begin() : own.end() - 1;
    if (exceeds(*sound, limit_)) return false;
    own.erase(sound);
    return std::ranges::all_of(own, [&](double loss) { return exceeds(loss, limit_ / leeway); });
  });
}

bool Suspects::are_repeated_in(const std::vector<detail::Losses>& losses) const {
  return std::ranges::all_of(groups_, [&](const Group& group) {
    const detail::Losses& first = trials_.pass().losses[group.part];
    const detail::Losses& again = losses[group.part];
    const auto repeats = [&](std::size_t place) {
      if (!std::isfinite(first[place]) || !std::isfinite(again[place]))
        return !std::isfinite(again[place]);
      return std::abs(again[place]) > std::abs(first[place]) / leeway;
    };
    if (again.size() != first.size()) return false;
    return group.places.empty() ? repeats(0) : std::ranges::all_of(group.places, repeats);
  });
}

bool Suspects::shows_in(const detail::Losses& losses, const detail::Part& part,
                        std::int64_t size) const {
  if (losses.size() != 1) return any_exceeds(losses, limit_);
  const bool is_one = part.places.size() == 2 && part.places[0] == part.places[1];
  const std::int64_t count = part.places.empty() ? size : is_one ? 1 : std::ssize(part.places);
  return exceeds(losses[0], limit_for_mean(count, size));
}

}  // namespace spikeguard
