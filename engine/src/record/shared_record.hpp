#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "record/exclusion_file.hpp"
#include "spikeguard/communicator.hpp"
#include "storage/pinned_folder.hpp"

namespace spikeguard {

/// The exclusions of a run: in memory on every rank, and on disk on rank 0 alone.
class SharedRecord {
 public:
  /// Collective. Throws InputError on every rank. The arguments must outlive the record.
  SharedRecord(Communicator& communicator, const GuardOptions& options, Files& files);
  SharedRecord(const SharedRecord&) = delete;
  SharedRecord& operator=(const SharedRecord&) = delete;
  ~SharedRecord() { secure_at_end(); }

  const Exclusions& exclusions() const { return exclusions_; }
  /// Collective. What the data itself shows of the fields that the option `data_order` leaves open.
  /// Throws InputError on every rank if batches were excluded under another order.
  void note_order(const DataOrder& shown);
  /// The same without the check, for a run that resumes and does not see its first loader again.
  void learn_order(const DataOrder& shown);
  const DataOrder& shown_order() const { return shown_; }
  /// Collective. No rank returns before the lines are on disk; if they cannot be, all throw.
  void append(std::span<const ExclusionLine> lines);
  /// The same with no collective, for a line that no rank acts on. A failure is only told.
  void append_unheard(const ExclusionLine& line);

  /// Paths that begin with the option `directory` lead into the run's folder, wherever it is now.
  Files& files() { return folder_ ? *folder_ : files_; }
  /// Absolute, or empty where this rank has no folder.
  std::filesystem::path folder() { return folder_ ? folder_->place() : std::filesystem::path(); }
  bool folder_is_deleted() { return folder_ && folder_->is_deleted(); }
  /// Makes sure that this run has the lock and that the file has every line. Throws Error.
  void secure();
  /// The same, but only once, and a failure is told. A folder that was deleted stays so.
  void secure_at_end() noexcept;
  /// Set once `secure` has found that the folder is another run's now.
  const std::optional<std::string>& takeover() const { return takeover_; }

 private:
  std::string open();
  void tell(std::string_view text) const;
  void tell_of_folder();

  Communicator& communicator_;
  const GuardOptions& options_;
  Files& files_;
  std::optional<PinnedFolder> folder_;
  std::filesystem::path told_place_;
  std::optional<ExclusionFile> file_;
  // The order in the file that the option `excluded` names.
  DataOrder given_order_;
  DataOrder shown_;
  std::optional<std::string> takeover_;
  // The process that is yet to secure the record at its end. A forked child is not.
  std::optional<pid_t> owner_;
  Exclusions exclusions_;
};

}  // namespace spikeguard
