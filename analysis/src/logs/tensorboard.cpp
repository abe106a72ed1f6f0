#include <algorithm>
#include <deque>
#include <set>

#include "logs/formats.hpp"
#include "spikeguard/detail/event_file.hpp"

namespace spikeguard::logs {
namespace {

namespace fs = std::filesystem;

// The event files of one run, one after another. `input` is the first, if that is open already.
class EventRun final : public Source {
 public:
  EventRun(std::unique_ptr<Input> input, std::string prefix, Context& context)
      : context_(context), input_(std::move(input)), prefix_(std::move(prefix)) {}

  void add_file(fs::path file) { waiting_.push_back(std::move(file)); }

  bool next(Record& record) override {
    for (std::string_view event; next_event(event);) {
      const EventScalars scalars = scalars_of_event(event);
      if (scalars.values.empty()) continue;
      builder_.add(context_.names.id("step"), static_cast<double>(scalars.step));
      builder_.add_text(context_.names.id("writer"), writer_at(scalars.wall_time));
      for (const auto& [tag, value] : scalars.values) {
        // A tag called "step" must not pass for the event's own.
        const std::string name = prefix_ + std::string(tag == "step" ? "tag/step" : tag);
        builder_.add(context_.names.id(name), value);
      }
      return builder_.finish(record, 0);
    }
    return false;
  }

  bool ended() const override { return !input_; }

 private:
  // A file goes on from one that had ended before it began. If none had, another process wrote it.
  const std::string& writer_at(double time) {
    if (writer_.empty()) {
      const auto done = std::ranges::find_if(ends_, [&](auto& end) { return end.second <= time; });
      writer_ = done != ends_.end() ? done->first : input_->name();
    }
    ends_[writer_] = time;
    return writer_;
  }

  bool next_event(std::string_view& event) {
    while (!input_ || !next_in_file(event)) {
      if (waiting_.empty()) return false;
      input_ = std::make_unique<Input>(waiting_.front(), context_.follow);
      waiting_.pop_front();
      writer_.clear();
      offset_ = 0;
    }
    return true;
  }

  bool next_in_file(std::string_view& event) {
    using enum EventRecord::State;
    while (input_) {
      const EventRecord record = first_record(input_->pending());
      if (record.event_size > limits::event_bytes) {
        fail("the event at byte {} is larger than the limit of {} MiB", offset_,
             limits::event_bytes / limits::mebibyte);
      }
      if (record.state == bad_size) {
        context_.notes.warn("left out the rest of {}, damaged at byte {}", shown(input_->name()),
                            offset_);
        input_.reset();
      } else if (record.state == no_size || record.state == unfinished) {
        if (input_->read_more()) continue;
        if (!input_->ended()) break;
        if (!std::exchange(input_, nullptr)->pending().empty()) context_.notes.warn_cut_off();
      } else {
        const std::size_t size = EventRecord::frame_size + record.event_size;
        const std::uint64_t start = std::exchange(offset_, offset_ + size);
        input_->consume(size);
        event = record.event;
        if (record.state == intact) return true;
        context_.notes.warn("left out damaged events, the first at byte {}", start);
      }
    }
    return false;
  }

  Context& context_;
  std::unique_ptr<Input> input_;
  std::string prefix_;
  std::deque<fs::path> waiting_;
  std::string writer_;                  // goes by the name of its first file
  std::map<std::string, double> ends_;  // the time of each writer's last event
  RecordBuilder builder_{context_};
  std::uint64_t offset_ = 0;
};

// Each folder with event files is a run. The runs take turns, so that all tags are seen early.
class EventFolder final : public Source {
 public:
  EventFolder(fs::path folder, Context& context) : folder_(std::move(folder)), context_(context) {
    look_for_files();
  }

  bool next(Record& record) override {
    do {
      for (std::size_t tried = 0; tried < runs_.size(); ++tried) {
        if (runs_[turn_++ % runs_.size()].next(record)) return true;
      }
    } while (context_.follow != Follow::no && look_for_files());
    return false;
  }

  bool ended() const override { return context_.follow != Follow::yes; }

 private:
  // Keras keeps one run in the folders "train" and "validation", which belong with the tag.
  std::string prefix_for(const fs::path& run_folder) const {
    fs::path run = run_folder.lexically_relative(folder_);
    std::string phase;
    if (phase_of_word(lowered(run.filename().string())) != Phase::unsaid) {
      phase = run.filename().string() + "/";
      run = run.parent_path();
    }
    return run.empty() || run == "." ? phase : run.string() + " - " + phase;
  }

  bool look_for_files() {
    const std::size_t known = seen_.size();
    const std::vector<fs::path> files = find_event_files(folder_);
    const auto apart = [&](auto& file) { return file.parent_path() != files[0].parent_path(); };
    const bool only_run = runs_.empty() && std::ranges::none_of(files, apart);
    for (const fs::path& file : files) {
      if (!seen_.insert(file).second) continue;
      const auto [run, is_new] = run_in_.try_emplace(file.parent_path(), runs_.size());
      if (is_new) runs_.emplace_back(nullptr, only_run ? "" : prefix_for(run->first), context_);
      runs_[run->second].add_file(file);
      if (runs_.size() <= limits::event_runs) continue;
      fail("it holds more than the limit of {} runs; name one run's folder", limits::event_runs);
    }
    return seen_.size() > known;
  }

  fs::path folder_;
  Context& context_;
  std::set<fs::path> seen_;
  std::deque<EventRun> runs_;
  std::map<fs::path, std::size_t> run_in_;
  std::size_t turn_ = 0;
};

}  // namespace

bool starts_event_file(std::string_view bytes) {
  return first_record(bytes).state >= EventRecord::State::unfinished;
}

std::vector<fs::path> find_event_files(const fs::path& folder) {
  // macOS and Windows put notes of their own beside a copied file, under nearly its name.
  static const Regex events("tfevents"), note(R"(^\._|Zone\.Identifier$)");
  std::vector<fs::path> files;
  std::error_code error, vanished;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!events.is_in(name) || note.is_in(name)) continue;
    if (entry->is_regular_file(vanished)) files.push_back(entry->path());
  }
  std::ranges::sort(files);
  return files;
}

std::unique_ptr<Source> read_event_file(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<EventRun>(std::move(input), "", context);
}

std::unique_ptr<Source> read_event_folder(const fs::path& folder, Context& context) {
  return std::make_unique<EventFolder>(folder, context);
}

}  // namespace spikeguard::logs
