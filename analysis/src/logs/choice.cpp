#include "logs/choice.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include <fmt/format.h>

#include "spikeguard/errors.hpp"

namespace spikeguard::logs {
namespace {

using NameIds = std::vector<NameId>;

constexpr std::size_t most_names_listed = 30;
constexpr double newest_own_format = 1;
// A name that comes less often than this, in a longer log, is a setting or a summary.
constexpr std::size_t fewest_in_a_series = 3;

template <class Score>
void keep_best(NameIds& names, Score score) {
  if (names.empty()) return;
  const auto best = score(*std::ranges::max_element(names, {}, score));
  std::erase_if(names, [&](NameId name) { return score(name) < best; });
}

std::string_view folder_of(std::string_view name) {
  return name.substr(0, name.size() - leaf_of(name).size());
}

class Chooser {
 public:
  Chooser(const Survey& survey, Format format, const ReadOptions& options, Context& context)
      : survey_(survey),
        format_(format),
        options_(options),
        context_(context),
        names_(context.names),
        seen_(survey.seen()) {
    has_many_steps_ = std::ranges::any_of(seen_, [&](NameId name) {
      return meaning(name).step >= StepFit::iteration && count(name) >= 10;
    });
  }

  Choice choose() {
    Columns& columns = choice_.columns;
    const auto version = names_.find(own_version_column);
    columns.own_log = version.has_value();
    if (version) check_version(*version);
    choice_.loss = settle(options_.loss, "--loss", "loss", &Chooser::find_loss);
    if (format_ == Format::console && choice_.loss) choice_.shape = usual_shape(*choice_.loss);
    choice_.grad_norm = settle(options_.grad_norm, "--grad-norm", "grad_norm", &Chooser::find_norm);
    for (const std::string& signal : options_.signals) {
      add_signal(signal, named(signal, "--signal"));
    }
    if (columns.own_log) add_own_signals();
    if (!choice_.loss && !choice_.grad_norm && choice_.signals.empty()) {
      throw InputError("there is nothing to read: name a column with --loss or --signal." +
                       offer());
    }
    choice_.step = settle(options_.step, "--step", "batch", &Chooser::find_step);
    for (const NameId name : seen_) {
      if (!choice_.epoch && meaning(name).step == StepFit::epoch) choice_.epoch = name;
      if (meaning(name).rank) choice_.rank = name;
    }
    const auto text = [&](std::optional<NameId> name) { return name ? names_[*name].text : ""; };
    columns.format = name_of(format_).flag;
    columns.step = text(choice_.step);
    columns.loss = text(choice_.loss);
    columns.grad_norm = text(choice_.grad_norm);
    count_ranks();
    return choice_;
  }

 private:
  const Meaning& meaning(NameId name) const { return names_[name].meaning; }
  std::size_t count(NameId name) const { return survey_[name].count; }
  bool stepwise(NameId name) const { return 2 * survey_[name].stepwise > count(name); }

  std::optional<NameId> settle(const std::string& given, const char* flag, const char* own_name,
                               std::optional<NameId> (Chooser::*find)() const) const {
    if (given == no_column) return std::nullopt;
    if (!given.empty()) return named(given, flag);
    return choice_.columns.own_log ? names_.find(own_name) : (this->*find)();
  }

  std::string list(const NameIds& names) const {
    std::string text;
    for (std::size_t i = 0; i < std::min(names.size(), most_names_listed); ++i) {
      text += "\n  " + shown(names_[names[i]].text);
    }
    if (names.size() <= most_names_listed) return text;
    return text + fmt::format("\n  and {} more", names.size() - most_names_listed);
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
    NameIds found = survey_.matching(text);
    keep_best(found, [&](NameId name) { return !meaning(name).held_out(); });
    if (one_run(found)) keep_outermost(found);
    if (found.size() == 1) return found[0];
    if (!found.empty()) {
      throw InputError(fmt::format("{} {} could be any of:{}", flag, shown(text), list(found)));
    }
    fail_on_text([&](NameId name) { return names_[name].text == text; });
    // Its values may begin later than the survey reaches.
    const auto known = names_.find(text);
    if (known && (survey_.complete() || context_.follow == Follow::yes)) return *known;
    throw InputError(fmt::format("{} {} has no values in it.{}", flag, shown(text), offer()));
  }

  template <class Test>
  void fail_on_text(Test chosen) const {
    for (const Record& record : survey_.records) {
      for (const Record::Text& text : record.texts) {
        if (chosen(text.name)) fail_on_cell(record, text, names_);
      }
    }
  }

  bool one_run(const NameIds& names) const {
    return std::ranges::all_of(names, [&](NameId name) {
      return run_of(names_[name].text) == run_of(names_[names[0]].text);
    });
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

  void drop_other_stages(NameIds& names) const {
    const NameId main =
        *std::ranges::max_element(names, {}, [&](NameId name) { return count(name); });
    std::erase_if(names, [&](NameId name) { return !survey_[name].overlaps(survey_[main]); });
  }

  void drop_copies(NameIds& names) const {
    const bool alike = std::ranges::all_of(names, [&](NameId name) {
      return survey_[name].digest == survey_[names[0]].digest && count(name) == count(names[0]);
    });
    if (alike && names.size() > 1) names.resize(1);
  }

  bool could_be_loss(NameId name) const {
    const Meaning& is = meaning(name);
    if (!is.training_loss() || is.loss == LossFit::auxiliary) return false;
    if (format_ != Format::console || stepwise(name)) return true;
    // "train 5000" may be the size of the data, and a lone "loss = 0" a line of source code.
    return is.loss > LossFit::implied && (count(name) >= fewest_in_a_series || !has_many_steps_);
  }

  std::optional<NameId> find_loss() const {
    NameIds names = seen_;
    std::erase_if(names, [&](NameId name) { return !could_be_loss(name); });
    if (names.empty()) return find_unnamed_loss();
    const bool same_run = one_run(names);
    if (same_run) drop_rarer(names, 5, true);
    // An epoch's summary line may well have the plainer name.
    if (format_ == Format::console) drop_rarer(names, 10);
    keep_best(names, [&](NameId name) { return meaning(name).loss; });
    if (format_ == Format::console) {
      // A training loss that only comes beside the validation loss was measured with it.
      keep_best(names, [&](NameId name) { return survey_[name].beside_validation < count(name); });
      drop_rarer(names, 2);
      drop_other_stages(names);
    } else if (same_run) {
      drop_rarer(names, 10);
    }
    if (same_run) drop_copies(names);
    if (names.size() == 1) return names[0];
    throw InputError("several columns could be the training loss. Choose one with --loss NAME:" +
                     list(names));
  }

  // Beside any other value, the loss may be there under a name that is not known.
  bool has_only_a_norm() const {
    const auto is_norm = [&](NameId name) { return meaning(name).grad_norm > 0; };
    return format_ != Format::console && std::ranges::any_of(seen_, is_norm) &&
           std::ranges::all_of(
               seen_, [&](NameId name) { return is_norm(name) || meaning(name).places(); });
  }

  std::optional<NameId> find_unnamed_loss() const {
    fail_on_text([&](NameId name) { return meaning(name).training_loss() && count(name) == 0; });
    NameIds names = seen_;
    std::erase_if(
        names, [&](NameId name) { return !meaning(name).anonymous || meaning(name).held_out(); });
    if (format_ != Format::console && names.size() == 1) return names[0];
    if (has_only_a_norm()) return std::nullopt;
    if (format_ == Format::pattern && seen_.empty()) {
      throw InputError("--pattern finds no number in any line");
    }
    if (format_ == Format::csv && seen_.empty()) throw InputError("it has a header but no rows");
    throw InputError(fmt::format(
        "read as {}, it has no training loss. Name one with --loss NAME{}.{}",
        name_of(format_).in_words,
        format_ == Format::console ? ", or describe its lines with --pattern REGEX" : "", offer()));
  }

  LineShape usual_shape(NameId loss) const {
    std::map<LineShape, std::size_t> counts;
    for (const Record& record : survey_.records) {
      if (record.find(loss)) ++counts[record.shape];
    }
    // Bars outnumber the lines that are printed beside them, but round and smooth their values.
    const auto best = std::ranges::max_element(counts, {}, [](const auto& entry) {
      const auto& [shape, lines] = entry;
      const bool printed_series = shape.stepwise() && !shape.bar && lines >= fewest_in_a_series;
      return std::tuple(printed_series, lines, shape.stepwise());
    });
    return best == counts.end() ? LineShape{} : best->first;
  }

  std::optional<NameId> find_norm() const {
    const std::string_view loss = choice_.loss ? names_[*choice_.loss].text : std::string_view();
    const std::size_t losses = choice_.loss ? count(*choice_.loss) : 0;
    NameIds names = seen_;
    std::erase_if(names, [&](NameId name) {
      const bool stray =
          format_ == Format::console && count(name) * 5 <= losses &&
          (count(name) < fewest_in_a_series || (meaning(name).grad_norm == 1 && !stepwise(name)));
      return meaning(name).grad_norm == 0 || meaning(name).held_out() || name == choice_.loss ||
             stray || (choice_.loss && run_of(names_[name].text) != run_of(loss));
    });
    keep_best(names, [&](NameId name) { return meaning(name).grad_norm; });
    drop_rarer(names, 2);
    keep_best(names, [&](NameId name) { return folder_of(names_[name].text) == folder_of(loss); });
    keep_outermost(names);
    drop_copies(names);
    if (names.size() == 1) return names[0];
    if (!names.empty()) {
      context_.notes.warn("norms",
                          "several columns could be the gradient norm, so none was taken. "
                          "Choose one with --grad-norm NAME:" +
                              list(names));
    }
    return std::nullopt;
  }

  std::optional<NameId> find_step() const {
    const NameId lead = choice_.lead();
    std::vector<const Record*> records;
    for (const Record& record : survey_.records) {
      if (record.find(lead) && record.shape.fits(choice_.shape.value_or(record.shape))) {
        records.push_back(&record);
      }
    }
    return choose_step(records, context_);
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
    for (const Record& record : survey_.records) {
      if (const auto found = record.find(version); found > newest_own_format) {
        throw InputError(fmt::format(
            "it has format version {}, and this spikeguard reads up to {}; upgrade spikeguard",
            *found, newest_own_format));
      }
    }
  }

  const Survey& survey_;
  Format format_;
  const ReadOptions& options_;
  Context& context_;
  const Names& names_;
  NameIds seen_;
  bool has_many_steps_ = false;
  Choice choice_;
};

}  // namespace

std::vector<std::optional<NameId>> Choice::values() const {
  std::vector<std::optional<NameId>> names{loss, grad_norm};
  names.insert(names.end(), signals.begin(), signals.end());
  return names;
}

std::string rank_column(const std::string& signal, int rank) {
  return fmt::format("{}/rank{}", signal, rank);
}

Choice choose_columns(const Survey& survey, Format format, const ReadOptions& options,
                      Context& context) {
  return Chooser(survey, format, options, context).choose();
}

}  // namespace spikeguard::logs
