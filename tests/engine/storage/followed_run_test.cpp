// The engine's writer and the log readers on the same files.
#include "logs/reading.hpp"
#include "record/run_log.hpp"

namespace spikeguard::logs::test {

BOOST_AUTO_TEST_CASE(a_guarded_run_is_followed_through_a_new_column_and_a_rollback) {
  for (const char* format : {"csv", "tensorboard"}) {
    const ScratchFolder folder;
    RunLog run(folder.path(), 0, true);
    const auto train = [&](std::int64_t first, std::int64_t end, bool validates, double loss) {
      for (std::int64_t batch = first; batch < end; ++batch) {
        LogRow row{.batch = batch, .values = {{"loss", loss}, {"grad_norm", 1}}};
        if (validates) row.values.emplace_back("val_loss", 9);
        run.write(row);
      }
    };
    std::deque<std::function<void()>> actions{[&] { train(0, 4, false, 3); },
                                              [&] { train(4, 6, true, 3); }, [&] { run.rewind(2); },
                                              [&] { train(2, 4, false, 2); }};
    ReadOptions options = following(actions);
    options.format = format;
    LogReader reader(folder.path(), options);
    BOOST_TEST(steps_of(reader) == "0 1 2 3 4 5 !2 3");
  }
}

}  // namespace spikeguard::logs::test
