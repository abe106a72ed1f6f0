#pragma once

#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <deque>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "record/run_log.hpp"
#include "spikeguard/guard.hpp"

namespace spikeguard {

/// Makes a row of each verdict, and has rank 0 write it into the guard's directory, beside
/// options.json. A row that cannot be written never ends the run: the user is told, and it waits
/// for the next try. Only `start`, `open` and `begin_row` are collective.
class BatchLog {
 public:
  /// Writes through the guard's own files, which follow its folder.
  BatchLog(Guard& guard, Communicator& communicator, bool tensorboard, bool per_rank);
  BatchLog(Guard& guard, Communicator& communicator, bool tensorboard, bool per_rank, Files& files);
  BatchLog(const BatchLog&) = delete;
  BatchLog& operator=(const BatchLog&) = delete;
  ~BatchLog();

  /// Writes options.json. The logs are left alone until the first row, since the guard may yet be
  /// moved to a later batch.
  void start();
  /// Opens the logs now. Throws InputError on every rank if they are another program's.
  void open();
  /// Before `open` and the first row: if the run goes on before the end of metrics.csv, the file is
  /// first copied into earlier/. A log that begins at batch 0 does so unasked.
  void keep_earlier_rows() { keeps_earlier_rows_ = true; }

  /// From the guard's readings. A batch that ended the data unevenly gets no row.
  void begin_row(const Verdict& verdict, double own_weight);
  bool has_row() const { return row_.has_value(); }
  void set_rate(double scheduled, double scale);
  /// What follows does not count toward `step_time`.
  void stop_clock();
  /// A value for the next row that ends. The guard's own value of that name wins.
  void add(std::string name, double value);
  void end_row();
  /// The row that ends next waits for `write_put_off`, a later row or `catch_up`.
  void put_off() { is_put_off_ = row_.has_value(); }
  void write_put_off();

  /// The guard has jumped: the next row replaces those of its batch and later ones.
  void follow();
  /// The same, at once, after a rollback. The rows that go are kept in earlier/.
  void cut_back();
  /// Tries the waiting rows now.
  void catch_up();
  /// The same, and puts all rows on disk.
  void sync();

 private:
  using Clock = std::chrono::steady_clock;

  void add_ranks(double own_weight);
  void begin_at(std::int64_t batch);
  void open_at(std::int64_t batch);
  void keep_abandoned();
  void write_waiting();
  void attempt(const std::function<void()>& work);
  void tell(std::string_view text) const;

  Guard& guard_;
  Communicator& communicator_;
  bool tensorboard_;
  bool per_rank_;
  Files& files_;
  // A forked child that ends must leave the logs alone.
  pid_t process_ = ::getpid();
  // Empty unless this rank writes.
  std::filesystem::path directory_;
  std::optional<RunLog> log_;
  // False until `log_` stands at the guard's batch.
  bool is_open_ = false;
  bool has_begun_ = false;
  bool keeps_earlier_rows_ = false;
  // Whether an empty file is taken for one that an earlier try left.
  bool owns_metrics_file_ = false;

  std::optional<LogRow> row_;
  bool is_put_off_ = false;
  std::vector<std::pair<std::string, double>> added_;
  // Since the last row; empty while the clock is stopped.
  std::optional<Clock::time_point> clock_;

  std::deque<LogRow> waiting_;
  // Rows between tries, which is 0 while all is well, and how many of them are still to come.
  int pause_ = 0;
  int rows_to_next_try_ = 0;
};

}  // namespace spikeguard
