#include <algorithm>
#include <deque>
#include <set>

#include "logs/formats.hpp"
#include "spikeguard/detail/event_file.hpp"

namespace spikeguard::logs {
namespace {

namespace fs = std::filesystem;

class EventFile final : public Source {
 public:
  EventFile(std::unique_ptr<Input> input, std::string prefix, Context& context)
      : context_(context), input_(std::move(input)), prefix_(std::move(prefix)) {}

  bool next(Record& record) override {
    for (std::string_view event; next_event(event);) {
      const EventScalars scalars = scalars_of_event(event);
      if (scalars.values.empty()) continue;
      builder_.add(context_.names.id("step"), static_cast<double>(scalars.step));
      for (const auto& [tag, value] : scalars.values) {
        // A tag called "step" must not pass for the event's own.
        const std::string name = prefix_ + std::string(tag == "step" ? "tag/step" : tag);
        builder_.add(context_.names.id(name), value);
      }
      return builder_.finish(record, 0);
    }
    if (input_->ended() && !lost_ && !input_->pending().empty()) context_.notes.warn_cut_off();
    return false;
  }

  bool ended() const override { return lost_ || input_->ended(); }

 private:
  bool next_event(std::string_view& event) {
    using enum EventRecord::State;
    while (!lost_) {
      const EventRecord record = first_record(input_->pending());
      if (record.event_size > limits::event_bytes) {
        fail("the event at byte {} is larger than the limit of {} MiB", offset_,
             limits::event_bytes / limits::mebibyte);
      }
      if (record.state == bad_size) {
        lost_ = true;
        context_.notes.warn("left out the rest of an event file, damaged at byte {}", offset_);
      } else if (record.state == no_size || record.state == unfinished) {
        if (!input_->read_more()) break;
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
  RecordBuilder builder_{context_};
  std::uint64_t offset_ = 0;
  bool lost_ = false;
};

// Each folder with event files is a run, whose files follow each other in time. The runs take
// turns, so that all their tags are seen early.
class EventFolder final : public Source {
 public:
  EventFolder(fs::path folder, Context& context) : folder_(std::move(folder)), context_(context) {
    look_for_files();
  }

  bool next(Record& record) override {
    do {
      for (std::size_t tried = 0; tried < runs_.size(); ++tried) {
        if (next_of(runs_[turn_++ % runs_.size()], record)) return true;
      }
    } while (context_.follow != Follow::no && look_for_files());
    return false;
  }

  bool ended() const override { return context_.follow != Follow::yes; }

 private:
  struct Run {
    fs::path folder;
    std::string prefix;
    std::deque<fs::path> waiting;
    std::unique_ptr<EventFile> file;
  };

  bool next_of(Run& run, Record& record) {
    while (!run.file || !run.file->next(record)) {
      if (run.waiting.empty()) {
        if (run.file && run.file->ended()) run.file.reset();
        return false;
      }
      auto input = std::make_unique<Input>(run.waiting.front(), context_.follow);
      run.waiting.pop_front();
      run.file = std::make_unique<EventFile>(std::move(input), run.prefix, context_);
    }
    return true;
  }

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
      const fs::path folder = file.parent_path();
      auto run = std::ranges::find(runs_, folder, &Run::folder);
      if (run == runs_.end()) run = runs_.insert(run, {folder, only_run ? "" : prefix_for(folder)});
      run->waiting.push_back(file);
      if (runs_.size() <= limits::event_runs) continue;
      fail("it holds more than the limit of {} runs; name one run's folder", limits::event_runs);
    }
    return seen_.size() > known;
  }

  fs::path folder_;
  Context& context_;
  std::set<fs::path> seen_;
  std::deque<Run> runs_;
  std::size_t turn_ = 0;
};

}  // namespace

bool starts_event_file(std::string_view bytes) {
  return first_record(bytes).state >= EventRecord::State::unfinished;
}

std::vector<fs::path> find_event_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    std::error_code vanished;
    const bool named = entry->path().filename().string().find("tfevents") != std::string::npos;
    if (named && entry->is_regular_file(vanished)) files.push_back(entry->path());
  }
  std::ranges::sort(files);
  return files;
}

std::unique_ptr<Source> read_event_file(std::unique_ptr<Input> input, Context& context) {
  return std::make_unique<EventFile>(std::move(input), "", context);
}

std::unique_ptr<Source> read_event_folder(const fs::path& folder, Context& context) {
  return std::make_unique<EventFolder>(folder, context);
}

}  // namespace spikeguard::logs
