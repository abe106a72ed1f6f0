// Ten times the log and the excluded-batches file, beside the usual size ten times over.

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <stdexcept>

#include "paired.hpp"
#include "record/exclusion_file.hpp"
#include "run_command.hpp"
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

class Silenced {
 public:
  explicit Silenced(int descriptor) : descriptor_(descriptor), saved_(dup(descriptor)) {
    const int nowhere = open("/dev/null", O_WRONLY);
    if (saved_ < 0 || nowhere < 0) throw std::runtime_error("cannot silence the output");
    dup2(nowhere, descriptor_);
    close(nowhere);
  }
  Silenced(const Silenced&) = delete;
  Silenced& operator=(const Silenced&) = delete;
  ~Silenced() {
    std::fflush(nullptr);
    dup2(saved_, descriptor_);
    close(saved_);
  }

 private:
  int descriptor_;
  int saved_;
};

void replay_log(const fs::path& file) {
  const Silenced output(STDOUT_FILENO);
  const Silenced notes(STDERR_FILENO);
  if (run_command({"replay", file, "--json"}) != 0) throw std::runtime_error("the replay failed");
}

constexpr std::int64_t batches_per_skip = 100;

void write_exclusions(const fs::path& folder, int skips) {
  std::vector<ExclusionLine> lines;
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
    lines.emplace_back(SkipLine{event, 0, batch, 1, {{"loss", 0, 9}}});
  }
  fs::create_directory(folder);
  ExclusionFile(folder / exclusion_file_name, {}).append(lines);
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
