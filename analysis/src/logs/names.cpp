#include "logs/names.hpp"

#include <algorithm>
#include <functional>

#include "logs/input.hpp"
#include "logs/text.hpp"

namespace spikeguard::logs {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view run_separator = " - ";

// In a struct, so that they are built at first use and not at every start of the program.
struct Vocabulary {
  WordSet training{"train training trn tr"};
  WordSet validation{
      "val vals valid validation validate validating eval evals evaluation evaluate evaluating "
      "test testing dev heldout holdout tel"};
  WordSet summary{"best final summary"};

  WordSet loss{"loss losses trl tel nll xent"};
  WordSet like_loss{"cost ce mse objective"};
  WordSet not_a_value{
      "scale scaler scaling weight weights coef coeff coefficient factor every interval freq fn "
      "type std stddev var variance min max minimum maximum limit expected threshold target time "
      "count ratio rank vs ppl perplexity delta diff change improvement norm grad"};
  WordSet filler{
      "step steps batch minibatch iter iteration it per cur current raw reduced global local "
      "metric metrics history hist log list curve all total tot overall combined scalar"};
  WordSet averaged{"avg average averaged mean smooth smoothed ema running moving epoch epochs"};
  WordSet objective{"lm language model modeling main"};
  WordSet auxiliary{"z aux auxiliary balance balancing lb router moe mtp reg regularization"};

  WordSet gradient{"grad grads gradient gradients g"};
  WordSet norm{"norm norms"};
  WordSet gradient_norm{"gnorm gnorms gradnorm gn"};
  WordSet norm_filler{"l 2 0 pre preclip before unclipped optim optimizer model value values"};
  WordSet altered_norm{"clipped post postclip after"};

  WordSet step{"step steps update updates"};
  WordSet timestep{"timestep timesteps"};
  WordSet iteration{"iter iters iteration iterations itr"};
  WordSet counter_suffix{"idx index id no nr num number count total"};
  WordSet step_filler{"cur current num n trainer optimizer optim opt at"};
  WordSet not_a_step{
      "per of max min warmup save eval log logging every skipped nan time accumulation accum "
      "remaining this since start end last sec ms tokens samples loss losses"};
  WordSet like_epoch{"pass round cycle lap outer"};
  WordSet short_step{"s it x index position counter"};

  WordSet unit{"s ms us sec secs seconds min m h it k b kb mb gb kib mib gib tflops"};
  WordSet log_level{"info debug warning warn notice"};

  WordSet run{"run experiment exp trial fold seed"};
  WordSet label{"rank model variant config method optimizer algorithm algo arch setting sweep"};
  WordSet series_filler{"name id idx uuid number random starting start training global local cv"};

  WordSet anonymous{"value values y scalar data"};
  WordSet names_phase{"type split phase mode stage set subset kind event partition loop prefix"};
  WordSet names_metric{"tag key name metric variable"};
};

const Vocabulary& vocabulary() {
  static const Vocabulary words;
  return words;
}

bool any_in(const Words& words, const WordSet& set) {
  return std::ranges::any_of(words, std::cref(set));
}
bool has_word(const Words& words, const char* word) { return std::ranges::count(words, word) > 0; }

std::string_view without_run(std::string_view name) {
  const std::size_t at = name.rfind(run_separator);
  return at == name.npos ? name : name.substr(at + run_separator.size());
}

// The words from the last part of a path that has one of the set: what comes before only says
// where the value was kept.
Words words_from_part_with(std::string_view path, const WordSet& set) {
  for (std::size_t end = path.size();;) {
    const std::size_t slash = path.substr(0, end).rfind('/');
    const std::size_t start = slash == path.npos ? 0 : slash + 1;
    if (any_in(words_of(path.substr(start, end - start)), set)) return words_of(path.substr(start));
    if (start == 0) return {};
    end = slash;
  }
}

LossFit loss_fit(std::string_view metric, const Words& all) {
  const Vocabulary& is = vocabulary();
  const Words words = words_from_part_with(metric, is.loss);
  if (words.empty()) {
    const Words leaf = words_of(leaf_of(metric));
    if (leaf.size() != 1) return LossFit::none;
    const bool implied = is.training(leaf[0]) || is.validation(leaf[0]) || is.like_loss(leaf[0]);
    return implied ? LossFit::implied : LossFit::none;
  }
  if (any_in(words, is.not_a_value)) return LossFit::none;
  LossFit fit = has_word(all, "epoch") ? LossFit::averaged : LossFit::plain;
  bool after_loss = false;
  for (const std::string& word : words) {
    // A "loss value" is the loss, but a "value loss" is a critic's.
    const bool filler = is.filler(word) || phase_of_word(word) != Phase::unsaid ||
                        (after_loss && is.anonymous(word));
    if (is.loss(word)) {
      after_loss = true;
      if (word == "nll" || word == "xent") fit = std::min(fit, LossFit::component);
    } else if (!filler) {
      fit = std::min(fit, is.auxiliary(word)   ? LossFit::auxiliary
                          : is.averaged(word)  ? LossFit::averaged
                          : is.objective(word) ? LossFit::objective
                                               : LossFit::component);
    }
  }
  return fit;
}

int grad_norm_fit(std::string_view metric, const Words& all) {
  const Vocabulary& is = vocabulary();
  Words words = words_from_part_with(metric, is.gradient_norm);
  const bool plainly = !words.empty() || any_in(all, is.gradient);
  if (words.empty()) words = words_from_part_with(metric, is.norm);
  if (words.empty()) return all.size() == 1 && all[0] == "grad" ? 1 : 0;
  // A bare "norm" is the gradient's, but "weights/norm" is not.
  if (!plainly) words = all;
  const bool before_clipping = has_word(words, "pre") || has_word(words, "before");
  int fit = plainly ? 2 : 1;
  for (const std::string& word : words) {
    if (is.averaged(word) || is.altered_norm(word)) {
      fit = 1;
    } else if (!is.gradient(word) && !is.norm(word) && !is.gradient_norm(word) &&
               !is.filler(word) && !is.norm_filler(word) && !is.training(word) &&
               !(before_clipping && word.starts_with("clip"))) {
      return 0;
    }
  }
  return fit;
}

StepFit step_fit(std::string_view name) {
  const Vocabulary& is = vocabulary();
  const std::size_t slash = name.find('/');
  if (slash != name.npos && is.unit(lowered(name.substr(0, slash))))
    return StepFit::none;  // ms/step
  Words words = words_of(leaf_of(name));
  const bool says_total = has_word(words, "total");
  while (words.size() > 1 &&
         (is.counter_suffix(words.back()) || phase_of_word(words.back()) != Phase::unsaid)) {
    words.pop_back();
  }
  if (words.empty() || words_of(name).back() == "max") return StepFit::none;
  const std::string last = words.back();
  words.pop_back();
  if (any_in(words, is.not_a_step) && !(words.size() == 1 && words[0] == "eval")) {
    return StepFit::none;
  }
  if (last == "epoch" || last == "ep") return StepFit::epoch;
  if (words.empty() && is.like_epoch(last)) return StepFit::epoch;
  if (words.empty() && is.short_step(last) && name == leaf_of(name)) return StepFit::guess;
  if (is.timestep(last)) return says_total ? StepFit::global_step : StepFit::timestep;
  const StepFit fit = is.step(last)        ? StepFit::step
                      : is.iteration(last) ? StepFit::iteration
                      : last == "batch"    ? StepFit::batch
                                           : StepFit::none;
  if (fit == StepFit::none) return fit;
  if (has_word(words, "global") && fit != StepFit::batch) return StepFit::global_step;
  const bool known = std::ranges::all_of(
      words, [&](const std::string& word) { return is.step_filler(word) || is.training(word); });
  return known && !says_total && run_of(name).empty() ? fit : StepFit::guess;
}

SeriesFit series_fit(Words words) {
  const Vocabulary& is = vocabulary();
  if (words == Words{"name"}) return SeriesFit::label;
  std::erase_if(words, std::cref(is.series_filler));
  if (words.size() == 1 && is.run(words[0])) return SeriesFit::run;
  return words.size() == 1 && is.label(words[0]) ? SeriesFit::label : SeriesFit::none;
}

}  // namespace

Phase phase_of_word(std::string_view word) {
  const Vocabulary& is = vocabulary();
  if (is.validation(word)) return Phase::validation;
  if (is.summary(word)) return Phase::summary;
  return is.training(word) ? Phase::training : Phase::unsaid;
}

Phase phase_of(std::string_view text) {
  Phase phase = Phase::unsaid;
  for (const std::string& word : words_of(text)) phase = std::max(phase, phase_of_word(word));
  return phase;
}

bool is_step_word(std::string_view word) {
  const Vocabulary& is = vocabulary();
  return is.step(word) || is.iteration(word) || is.timestep(word) || word == "batch" ||
         word == "epoch" || word == "global_step";
}

bool qualifies_step(std::string_view word) {
  const Vocabulary& is = vocabulary();
  return (is.not_a_step(word) && word != "eval") || word == "global" || word == "total" ||
         word == "micro";
}

bool is_unit(std::string_view word) {
  const std::size_t slash = word.find('/');
  const Vocabulary& is = vocabulary();
  return is.unit(word.substr(0, slash)) || (slash != word.npos && is.unit(word.substr(slash + 1)));
}

bool is_log_level(std::string_view word) { return vocabulary().log_level(word); }

Meaning meaning_of(std::string_view name) {
  name = name.substr(0, limits::name_bytes);
  const Vocabulary& is = vocabulary();
  const std::string_view metric = without_run(name);
  const Words words = words_of(metric);
  const Words leaf = words_of(leaf_of(name));
  Meaning meaning{.loss = loss_fit(metric, words), .grad_norm = grad_norm_fit(metric, words)};
  if (!meaning.measures()) meaning.step = step_fit(name);
  meaning.phase = phase_of(metric);
  if (leaf.empty()) return meaning;
  meaning.series = series_fit(leaf);
  meaning.anonymous = leaf.size() == 1 && is.anonymous(leaf[0]);
  meaning.names_phase = is.names_phase(leaf.back());
  meaning.names_metric = is.names_metric(leaf.back());
  meaning.closes_run = leaf == Words{"train", "runtime"};
  return meaning;
}

Words words_of(std::string_view name) {
  Words words;
  const auto add = [&](std::string_view text) {
    std::string word = lowered(text);
    const bool glued_loss = word.size() > 4 && word.ends_with("loss");
    words.push_back(glued_loss ? word.substr(0, word.size() - 4) : word);
    if (glued_loss) words.emplace_back("loss");
  };
  const auto lower = [](char c) { return (c >= 'a' && c <= 'z') || (c & 0x80) != 0; };
  for (std::size_t at = 0; at < name.size();) {
    std::size_t end = skip_while(name, at, is_digit);
    if (end == at) end = skip_while(name, skip_while(name, at, is_upper), lower);
    if (end > at) add(name.substr(at, end - at));
    at = std::max(end, at + 1);
  }
  return words;
}

std::string_view run_of(std::string_view name) {
  const std::size_t at = name.rfind(run_separator);
  return name.substr(0, at == name.npos ? 0 : at);
}

std::string_view leaf_of(std::string_view name) {
  name = without_run(name);
  return name.substr(name.rfind('/') + 1);
}

std::string rank_column(const std::string& signal, int rank) {
  return fmt::format("{}/rank{}", signal, rank);
}

Match match_of(const std::string& name, const std::string& text) {
  if (name == text) return Match::exact;
  const auto have = words_of(name);
  const auto want = words_of(text);
  if (want.empty()) return Match::none;
  if (have == want) return Match::words;
  const bool ends_in_it =
      words_of(leaf_of(name)) == want || name.ends_with(" - " + text) || name.ends_with("/" + text);
  return ends_in_it ? Match::ending : Match::none;
}

NameId Names::id(std::string_view text) {
  if (const auto known = find(text)) return *known;
  if (size() == limits::names) fail("it has more than the limit of {} names", limits::names);
  text = text.substr(0, limits::name_bytes);
  names_.push_back({std::string(text), meaning_of(text)});
  return ids_[names_.back().text] = size() - 1;
}

std::optional<NameId> Names::find(std::string_view text) const {
  const auto found = ids_.find(text.substr(0, limits::name_bytes));
  return found != ids_.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace spikeguard::logs
