// Ten times the log and the excluded-batches file, beside the usual size ten times over.

#include <fstream>
#include <stdexcept>

#include "analysis/logged_run.hpp"
#include "paired.hpp"
#include "spikeguard/guard.hpp"
#include "support/scratch_folder.hpp"
#include "workloads.hpp"

namespace spikeguard::bench {
namespace {

namespace fs = std::filesystem;

void write_log(const fs::path& file, int rows) {
  std::ofstream out(file);
  HealthyLoss loss;
  out << "step,loss,grad_norm\n";
  for (int row = 0; row < rows; ++row) {
    out << row << ',' << loss.next() * (row % 1000 == 999 ? 3 : 1) << ',' << loss.next() << '\n';
  }
}

// What `spikeguard replay --json` does.
void replay_log(const fs::path& file) {
  analysis::LoggedRun run(file, {.on_note = [](const std::string& /*line*/) {}});
  run.read_all();
  const analysis::Replay replay = analysis::replay(run.series(), {});
  if (replay.events.empty()) throw std::runtime_error("the replay found no spike");
  dump_json(analysis::replay_json(run.series(), replay));
}

constexpr std::int64_t batches_per_skip = 100;

void write_exclusions(const fs::path& folder, int skips) {
  fs::create_directory(folder);
  std::ofstream out(folder / exclusion_file_name);
  out << R"({"type":"header","version":1})" << '\n';
  for (std::int64_t skip = 1; skip <= skips; ++skip) {
    const std::int64_t batch = skip * batches_per_skip - 1;
    const Event event{.signal = "loss",
                      .action = Action::skip,
                      .batch = batch,
                      .since_batch = batch,
                      .value = 9,
                      .expected = 3,
                      .limit = 3.2,
                      .ranks = {0}};
    out << dump_json(line_to_json(SkipLine{event, 0, batch, 1, {{"loss", 0, 9}}})) << '\n';
  }
}

// What a restart does with the file: it loads it, then asks about every batch.
void follow_exclusions(const fs::path& folder, int skips) {
  SingleProcess process;
  const Guard guard(process, {.directory = folder});
  int found = 0;
  for (std::int64_t batch = 0; batch < skips * batches_per_skip; ++batch) {
    found += guard.is_excluded(batch) ? 1 : 0;
  }
  if (found != skips) throw std::runtime_error("exclusions were lost");
}

template <class Use>
Paired time_tenfold(const fs::path& stem, int usual, void (*write)(const fs::path&, int), Use use) {
  const fs::path small = stem.string() + "-small";
  const fs::path large = stem.string() + "-large";
  write(small, usual);
  write(large, 10 * usual);
  const auto small_ten_times = [&] {
    for (int time = 0; time < 10; ++time) use(small, usual);
  };
  return time_paired([&] { use(large, 10 * usual); }, small_ten_times, 7);
}

void measure_growth() {
  const test::ScratchFolder folder;
  print_result("tenfold_log", "1,000,000 rows",
               time_tenfold(folder / "log", 100'000, write_log,
                            [](const fs::path& file, int /*rows*/) { replay_log(file); }));
  print_result("tenfold_exclusions", "10,000 lines",
               time_tenfold(folder / "run", 1000, write_exclusions, follow_exclusions));
}

}  // namespace
}  // namespace spikeguard::bench

int main() try { spikeguard::bench::measure_growth(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
