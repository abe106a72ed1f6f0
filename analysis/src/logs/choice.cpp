#include "logs/choice.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <tuple>

namespace spikeguard::logs {
namespace {

using NameIds = std::vector<NameId>;

constexpr double newest_own_format = 1;
// A name that comes less often than this, in a longer log, is a setting or a summary.
constexpr std::size_t fewest_in_a_series = 3;

void keep_best(NameIds& names, auto score) {
  if (names.empty()) return;
  const auto best = score(*std::ranges::max_element(names, {}, score));
  std::erase_if(names, [&](NameId name) { return score(name) < best; });
}

std::string_view folder_of(std::string_view name) {
  return name.substr(0, name.size() - leaf_of(name).size());
}

class Chooser {
 public:
  Chooser(const Survey& survey, Context& context) : survey_(survey), context_(context) {}

  Choice choose() {
    Columns& columns = choice_.columns;
    const auto version = names_.find(own_version_column);
    columns.own_log = version.has_value();
    if (version) check_version(*version);
    choice_.loss = settle(options_.loss, "--loss", "loss", &Chooser::find_loss);
    if (console_ && choice_.loss) choice_.shape = usual_shape(*choice_.loss);
    choice_.grad_norm = settle(options_.grad_norm, "--grad-norm", "grad_norm", &Chooser::find_norm);
    for (const std::string& text : options_.signals) add_signal(text, named(text, "--signal"));
    if (columns.own_log) add_own_signals();
    if (!choice_.loss && !choice_.grad_norm && choice_.signals.empty()) {
      fail("there is nothing to read: name a column with --loss or --signal.{}", offer());
    }
    choice_.step = settle(options_.step, "--step", "batch", nullptr);
    choose_counts(survey_, choice_, context_);
    const auto text = [&](std::optional<NameId> name) { return name ? names_[*name].text : ""; };
    columns.format = info_of(context_.format).flag;
    columns.step = text(choice_.step);
    columns.loss = text(choice_.loss);
    columns.grad_norm = text(choice_.grad_norm);
    count_ranks();
    return choice_;
  }

 private:
  const Meaning& meaning(NameId name) const { return names_[name].meaning; }
  std::size_t count(NameId name) const { return survey_[name].count; }
  const std::vector<const Record*>& records(NameId name) const { return survey_[name].records; }

  bool stepwise(NameId name) const {
    const auto has_step = [](const Record* record) { return record->shape.stepwise(); };
    return 2 * std::ranges::count_if(records(name), has_step) > std::ssize(records(name));
  }

  NameIds seen_if(auto test) const {
    NameIds names = seen_;
    std::erase_if(names, std::not_fn(test));
    return names;
  }

  std::optional<NameId> settle(const std::string& given, const char* flag, const char* own_name,
                               std::optional<NameId> (Chooser::*find)() const) const {
    if (given == no_column) return std::nullopt;
    if (!given.empty()) return named(given, flag);
    if (choice_.columns.own_log) return names_.find(own_name);
    return find != nullptr ? (this->*find)() : std::nullopt;
  }

  std::string list(const NameIds& names) const {
    return listed(names, [&](NameId name) { return names_[name].text; });
  }

  std::string offer() const {
    if (seen_.empty()) return " It holds no named number.";
    NameIds names = seen_;
    std::ranges::stable_sort(names, std::greater{}, [&](NameId name) {
      return std::pair(meaning(name).measures(), count(name));
    });
    return " It has numbers under:" + list(names);
  }

  NameId named(const std::string& text, const char* flag) const {
    const auto match = [&](NameId name) { return match_of(names_[name].text, text); };
    NameIds found = seen_if([&](NameId name) { return match(name) != Match::none; });
    keep_best(found, match);
    keep_best(found, [&](NameId name) { return !meaning(name).held_out(); });
    if (one_run(found)) keep_outermost(found);
    if (found.size() == 1) return found[0];
    if (!found.empty()) fail("{} {} could be any of:{}", flag, shown(text), list(found));
    fail_on_text([&](NameId name) { return names_[name].text == text; });
    // Its values may begin later than the survey reaches.
    const auto known = names_.find(text);
    if (known && (survey_.complete() || context_.follow == Follow::yes)) return *known;
    fail("{} {} has no values in it.{}", flag, shown(text), offer());
  }

  void fail_on_text(auto chosen) const {
    for (const Record& record : survey_.records) {
      for (const Record::Text& text : record.texts) {
        if (chosen(text.name)) fail_on_cell(record, text, names_);
      }
    }
  }

  bool one_run(const NameIds& names) const {
    const auto run = [&](NameId name) { return run_of(names_[name].text); };
    return std::ranges::all_of(names, [&](NameId name) { return run(name) == run(names[0]); });
  }

  void keep_outermost(NameIds& names) const {
    keep_best(names, [&](NameId name) { return -std::ranges::count(names_[name].text, '/'); });
  }

  void drop_rarer(NameIds& names, std::size_t factor, bool only_strays = false) const {
    std::size_t most = 0;
    for (const NameId name : names) most = std::max(most, count(name));
    std::erase_if(names, [&](NameId name) {
      return count(name) * factor <= most && (!only_strays || count(name) < fewest_in_a_series);
    });
  }

  // Of names that all have the same values, the one with a gradient norm beside it stays.
  void drop_copies(NameIds& names) const {
    for (const NameId name : names) {
      const auto& own = records(name);
      const auto& first = records(names[0]);
      // A survey may end between two lines of one step.
      if (std::abs(std::ssize(own) - std::ssize(first)) > (console_ ? 1 : 0)) return;
      for (std::size_t i = 0; i < std::min(own.size(), first.size()); ++i) {
        if (!same_when_rounded(*own[i]->find(name), *first[i]->find(names[0]))) return;
      }
    }
    keep_best(names, [&](auto id) { return records(id)[0]->count(names_, &Meaning::measures); });
    if (!names.empty()) names.resize(1);
  }

  bool printed_at_every_step(NameId name) const {
    const auto& lines = records(name);
    if (!meaning(name).whole_loss() || !stepwise(name) || lines.size() < 3) return false;
    const auto step = lines[1]->step_name(names_);
    return step && lines[2]->find(step) == *lines[1]->find(step) + 1;
  }

  // "loss" is better than "lm loss", unless each has lines of its own and so is a series.
  void keep_plainest(NameIds& names) const {
    const NameId best = std::ranges::max(names, {}, [&](auto name) { return meaning(name).loss; });
    keep_best(names, [&](NameId name) {
      return meaning(name).loss == meaning(best).loss ||
             (meaning(name).whole_loss() && stepwise(name) && survey_[name].beside(best) == 0);
    });
  }

  void narrow_console_losses(NameIds& names) const {
    // What comes more often than every step is the loss of a layer, and what comes far less often
    // than the rest is a summary. Either may well have the plainer name.
    if (std::ranges::any_of(names, [&](NameId name) { return printed_at_every_step(name); })) {
      keep_best(names, [&](NameId name) { return stepwise(name); });
    }
    drop_rarer(names, 10);
    keep_plainest(names);
    // A training loss that only comes beside the validation loss was measured with it.
    const auto alone = [&](auto* line) { return !line->count(names_, &Meaning::validation_loss); };
    keep_best(names, [&](NameId name) { return std::ranges::any_of(records(name), alone); });
    drop_rarer(names, 2);
    // The rest belong to other stages.
    const NameId main = std::ranges::max(names, {}, [&](NameId name) { return count(name); });
    keep_best(names, [&](NameId name) { return survey_[name].overlaps(survey_[main]); });
  }

  bool could_be_loss(NameId name) const {
    const Meaning& is = meaning(name);
    if (!is.training_loss() || is.loss == LossFit::auxiliary) return false;
    if (!console_ || stepwise(name)) return true;
    // "train 5000" may be the size of the data, and a lone "loss = 0" a line of source code.
    return is.loss > LossFit::implied && (count(name) >= fewest_in_a_series || !has_many_steps_);
  }

  std::optional<NameId> find_loss() const {
    NameIds names = seen_if([&](NameId name) { return could_be_loss(name); });
    if (names.empty()) return find_unnamed_loss();
    const bool same_run = one_run(names);
    if (same_run) drop_rarer(names, 5, true);
    console_ ? narrow_console_losses(names) : keep_plainest(names);
    if (same_run) drop_rarer(names, 10);
    if (same_run) drop_copies(names);
    if (names.size() == 1) return names[0];
    fail("several columns could be the training loss. Choose one with --loss NAME:{}", list(names));
  }

  // Beside any other value, the loss may be there under a name that is not known.
  bool has_only_a_norm() const {
    const auto is_norm = [&](NameId name) { return meaning(name).grad_norm > 0; };
    return !console_ && std::ranges::any_of(seen_, is_norm) &&
           std::ranges::all_of(
               seen_, [&](NameId name) { return is_norm(name) || meaning(name).places(); });
  }

  std::optional<NameId> find_unnamed_loss() const {
    fail_on_text([&](NameId name) { return meaning(name).training_loss() && count(name) == 0; });
    const NameIds names =
        seen_if([&](NameId name) { return meaning(name).anonymous && !meaning(name).held_out(); });
    if (!console_ && names.size() == 1) return names[0];
    if (has_only_a_norm()) return std::nullopt;
    const Format format = context_.format;
    if (format == Format::pattern && seen_.empty()) fail("--pattern finds no number in any line");
    if (format == Format::csv && seen_.empty()) fail("it has a header but no rows");
    fail("read as {}, it has no training loss. Name one with --loss NAME{}.{}",
         info_of(format).in_words, console_ ? ", or describe its lines with --pattern REGEX" : "",
         offer());
  }

  LineShape usual_shape(NameId loss) const {
    std::map<LineShape, std::size_t> counts{{LineShape{}, 0}};
    for (const Record* record : records(loss)) ++counts[record->shape];
    // Bars outnumber the lines that are printed beside them, but round and smooth their values.
    const auto score = [](const auto& entry) {
      const auto& [shape, n] = entry;
      return std::tuple(shape.printed_step() && n >= fewest_in_a_series, n, shape.stepwise());
    };
    return std::ranges::max_element(counts, {}, score)->first;
  }

  std::optional<NameId> find_norm() const {
    const std::string_view loss = choice_.loss ? names_[*choice_.loss].text : std::string_view();
    const std::size_t losses = choice_.loss ? count(*choice_.loss) : 0;
    NameIds names = seen_if([&](NameId name) {
      const Meaning& is = meaning(name);
      if (is.grad_norm == 0 || is.held_out() || name == choice_.loss) return false;
      const bool doubtful =
          count(name) < fewest_in_a_series || (is.grad_norm == 1 && !stepwise(name));
      if (console_ && count(name) * 5 <= losses && doubtful) return false;
      return !choice_.loss || run_of(names_[name].text) == run_of(loss);
    });
    keep_best(names, [&](NameId name) { return meaning(name).grad_norm; });
    drop_rarer(names, 2);
    keep_best(names, [&](NameId name) { return folder_of(names_[name].text) == folder_of(loss); });
    keep_outermost(names);
    drop_copies(names);
    if (names.size() == 1) return names[0];
    if (names.empty()) return std::nullopt;
    context_.notes.warn(
        "several columns could be the gradient norm, so none was taken. Choose one with "
        "--grad-norm NAME:{}",
        list(names));
    return std::nullopt;
  }

  void add_signal(const std::string& text, NameId name) {
    choice_.signals.push_back(name);
    choice_.columns.signals.push_back(text);
  }

  void add_own_signals() {
    for (NameId name = 0; name < names_.size(); ++name) {
      const std::string& text = names_[name].text;
      if (text != "loss" && text != "grad_norm" && name != choice_.loss &&
          name != choice_.grad_norm && std::ranges::count(choice_.signals, name) == 0 &&
          (names_.find(text + "_limit") || names_.find(rank_column(text, 0)))) {
        add_signal(text, name);
      }
    }
  }

  void count_ranks() {
    for (const std::optional<NameId> name : choice_.values()) {
      int ranks = 0;
      while (name && names_.find(rank_column(names_[*name].text, ranks))) ++ranks;
      choice_.columns.ranks = std::max(choice_.columns.ranks, ranks);
    }
  }

  void check_version(NameId version) const {
    for (const Record* record : records(version)) {
      if (const double found = *record->find(version); found > newest_own_format) {
        fail("it has format version {}, and this spikeguard reads up to {}; upgrade spikeguard",
             found, newest_own_format);
      }
    }
  }

  const Survey& survey_;
  Context& context_;
  const ReadOptions& options_ = context_.options;
  const Names& names_ = context_.names;
  const bool console_ = context_.format == Format::console;
  const NameIds seen_ = survey_.seen();
  const bool has_many_steps_ = std::ranges::any_of(seen_, [this](NameId name) {
    return meaning(name).step >= StepFit::iteration && count(name) >= 10;
  });
  Choice choice_;
};

}  // namespace

std::vector<std::optional<NameId>> Choice::values() const {
  std::vector<std::optional<NameId>> names{loss, grad_norm};
  names.insert(names.end(), signals.begin(), signals.end());
  return names;
}

Choice choose_columns(const Survey& survey, Context& context) {
  return Chooser(survey, context).choose();
}

}  // namespace spikeguard::logs
