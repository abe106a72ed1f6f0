#include "progress.hpp"

#include <cmath>
#include <cstdio>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "spikeguard/detail/json.hpp"
#include "spikeguard/detail/text.hpp"

namespace example {
namespace {

using spikeguard::Json;

void print_line(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

std::filesystem::path summary_path(const std::filesystem::path& folder) {
  return folder / "summary.json";
}

// A NaN would print with its sign, which means nothing.
double shown(double value) { return std::isnan(value) ? std::abs(value) : value; }

Json summary_json(const Outcome& outcome) {
  const auto& [batch, step, epoch, batch_in_epoch] = outcome.position;
  Json json{{"version", 1},
            {"steps", step},
            {"skipped", batch - step},
            {"rollbacks", outcome.rollbacks},
            {"val_loss", outcome.val_loss ? spikeguard::json_number(*outcome.val_loss) : Json()},
            {"weights_hash", fmt::format("{:016x}", outcome.weights_hash)},
            {"ranks", outcome.ranks},
            {"finished", outcome.stop == spikeguard::Stop::none}};
  if (const auto& peak = outcome.largest_activation) {
    json["largest_activation"] = {{"value", peak->value}, {"module", peak->module}};
  }
  if (const auto& recovery = outcome.recovery) {
    json["recovery"] = {{"returns", recovery->returns},
                        {"dropped_samples", recovery->dropped_samples},
                        {"cap", recovery->cap ? Json(*recovery->cap) : Json()},
                        {"experiments", recovery->experiments},
                        {"redone", recovery->redone},
                        {"budget", recovery->budget}};
  }
  return json;
}

}  // namespace

void print_step(const Settings& settings, std::int64_t step, const spikeguard::Verdict& verdict,
                double learning_rate, std::optional<double> val_loss) {
  if (settings.print_every == 0) return;
  if (step != 1 && step % settings.print_every != 0 && !val_loss) return;
  print_line(fmt::format("step {}/{}  batch {}  loss {:.4f}  grad_norm {:.3f}  lr {:.2e}{}", step,
                         settings.steps, verdict.batch, shown(verdict.loss), verdict.grad_norm,
                         learning_rate,
                         val_loss ? fmt::format("  val_loss {:.4f}", shown(*val_loss)) : ""));
}

void remove_summary(const Settings& settings) {
  std::filesystem::remove(summary_path(settings.out));
}

void sum_up(const Outcome& outcome) {
  spikeguard::replace_file(summary_path(outcome.folder),
                           spikeguard::dump_json(summary_json(outcome), 2) + "\n");
  const spikeguard::Position& position = outcome.position;
  if (outcome.stop != spikeguard::Stop::none) {
    print_line(fmt::format("stopped after {} steps, with a checkpoint; the same command goes on",
                           position.step));
    return;
  }
  std::string line = fmt::format("done: steps {}, skipped {}, rollbacks {}", position.step,
                                 position.batch - position.step, outcome.rollbacks);
  if (outcome.val_loss) line += fmt::format(", val_loss {:.4f}", shown(*outcome.val_loss));
  if (const auto& peak = outcome.largest_activation) {
    line += fmt::format(", largest activation {:.4g} at {}", peak->value,
                        spikeguard::printable(peak->module));
  }
  print_line(line);
}

void print_reproduction(const std::string& recorded, int rank, std::span<const double> losses,
                        const std::optional<spikeguard::Finding>& finding) {
  print_line("recorded: " + spikeguard::printable(recorded));
  print_line(fmt::format("run again as rank {}: loss {:.4g}", rank, fmt::join(losses, ", ")));
  print_line(finding ? "found: " + describe(*finding) : "found: no NaN or infinity");
}

}  // namespace example
