// An adapter for a "framework" of plain arrays, in which SGD fits a line. It needs no LibTorch.
// One batch holds a NaN and is skipped, and one update is spoilt and rolled back:
//   mpirun -n 2 own_adapter
//
// It writes into the folder `run`, and resumes from there. docs/contributing.md walks through it.
#include <array>
#include <cmath>
#include <cstring>
#include <iostream>
#include <map>
#include <random>
#include <utility>

#include <spikeguard/detail/adapter.hpp>
#include <spikeguard/mpi.hpp>

namespace {

using namespace spikeguard;
using namespace spikeguard::detail;

// The slope and the offset.
using Line = std::array<double, 2>;
constexpr double rate = 0.05;

bool is_finite(const Line& line) { return std::isfinite(line[0]) && std::isfinite(line[1]); }

class LineGradients final : public Gradients {
 public:
  LineGradients(Communicator& communicator, const Line& weights)
      : communicator_(communicator), weights_(weights) {}

  bool has(Placement placement) const override { return placement == Placement::local; }
  ScanResult scan(Placement) override { return scanner_.scan(views()); }
  void zero_non_finite(Placement) override { scanner_.zero_non_finite(views()); }
  void scale(Placement, double factor) override { scanner_.scale(views(), factor); }
  void average() override {
    communicator_.sum(values);
    scale(Placement::local, 1.0 / communicator_.size());
  }
  std::string name(Placement, std::size_t) const override { return "line"; }
  std::vector<std::pair<std::string, double>> norms() override {
    return {{"line", scan(Placement::local).norm}};
  }
  std::optional<std::string> non_finite_weight() override {
    if (is_finite(weights_)) return {};
    return "line";
  }

  Line values{};

 private:
  std::array<TensorView, 1> views() { return {{{values.data(), values.size(), ScalarType::fp64}}}; }

  Communicator& communicator_;
  const Line& weights_;
  Scanner scanner_;
};

// Plain SGD has no state, so the weights are all that a restore point holds.
class LineState final : public TrainingState {
 public:
  std::uint64_t prepare_snapshot(Scope) override { return sizeof(Line); }
  bool take_snapshot(int slot) override { return is_finite(snapshots[slot] = weights); }
  void load_snapshot(int slot, bool /*in_place*/) override { weights = snapshots.at(slot); }
  void free_snapshot(int slot) override { snapshots.erase(slot); }

  std::unique_ptr<StateSource> begin_save(Scope scope) override {
    return std::make_unique<Source>(weights, scope);
  }
  std::unique_ptr<StateTarget> begin_load(std::string_view /*outline*/, Origin) override {
    return std::make_unique<Target>(weights);
  }
  void load_whole(const WholeState&, Origin) override {
    throw InputError("this program has never written checkpoints of version 1");
  }
  std::map<std::string, double> settings() override { return {}; }
  bool change_setting(const std::string&, double) override { return false; }

  Line weights{};
  std::map<int, Line> snapshots;

 private:
  struct Source final : StateSource {
    Source(const Line& given, Scope wanted) : line(given), scope(wanted) {}
    std::vector<StoredTensor> tensors() override {
      if (scope == Scope::rest) return {};
      return {{"line", "float64", {2}, sizeof(Line), /*is_trained=*/true, {"line"}}};
    }
    std::string outline() override { return {}; }
    void read(std::size_t, std::uint64_t offset, std::span<char> bytes) override {
      std::memcpy(bytes.data(), reinterpret_cast<const char*>(line.data()) + offset, bytes.size());
    }
    const Line& line;
    Scope scope;
  };

  struct Target final : StateTarget {
    explicit Target(Line& given) : line(given) {}
    void write(std::size_t, std::uint64_t offset, std::string_view bytes) override {
      if (offset + bytes.size() > sizeof(Line)) throw InputError("the checkpoint is not of a line");
      std::memcpy(reinterpret_cast<char*>(line.data()) + offset, bytes.data(), bytes.size());
    }
    void finish() override {}
    Line& line;
  };
};

class LineAdapter final : public Adapter {
 public:
  explicit LineAdapter(Communicator& communicator) : gradients_(communicator, state_.weights) {}

  Line& weights() { return state_.weights; }

  // The framework's forward and backward pass, for the mean squared error.
  void forward_backward(const std::vector<std::pair<double, double>>& points) {
    const auto count = static_cast<double>(points.size());
    double loss = 0;
    for (const auto& [x, y] : points) {
      const double miss = (weights()[0] * x) + weights()[1] - y;
      loss += miss * miss / count;
      gradients_.values[0] += 2 * miss * x / count;
      gradients_.values[1] += 2 * miss / count;
    }
    observed_.push_back({"loss", loss});
  }

  TrainingState& state() override { return state_; }
  Gradients& gradients() override { return gradients_; }
  std::vector<Observation> take_observations() override { return std::exchange(observed_, {}); }
  void drop_observations() override { observed_.clear(); }
  void clear_gradients() override { gradients_.values = {}; }
  void step(double lr_scale, const std::function<double()>& /*evaluate*/) override {
    for (const int i : {0, 1}) weights()[i] -= lr_scale * rate * gradients_.values[i];
  }

  std::optional<double> learning_rate() override { return rate; }
  double highest_rate() override { return rate; }
  std::vector<WeightSize> weight_sizes() override {
    return {{"line", 2, std::hypot(weights()[0], weights()[1])}};
  }
  void swap_weights(int slot) override { std::swap(weights(), state_.snapshots.at(slot)); }
  std::vector<NonFiniteTensor> non_finite_tensors(Scanned scanned) override {
    if (scanned == Scanned::buffers || is_finite(weights())) return {};
    return {{.name = "line", .is_optimized = true}};
  }
  std::optional<std::string> failure_text(const std::exception& error) override {
    return error.what();
  }

  // All ranks start from zeros, and a line has no loss scaler, buffers or dropout.
  void share_weights() override {}
  bool scaler_can_back_off() override { return false; }
  void remember_buffers() override {}
  void restore_buffers() override {}
  void set_buffers_aside() override {}
  void bring_buffers_back() override {}
  void remember_generators(Moment) override {}
  void restore_generators(Moment) override {}

 private:
  LineState state_;
  LineGradients gradients_;
  std::vector<Observation> observed_;
};

// Points near y = 2x + 1. They follow from the batch index, so the run can go back to any batch.
class Points final : public Cursor {
 public:
  Points(const Position& position, int rank) : position_(position), rank_(rank) {}

  Drawn draw() override {
    if (position_.batch >= 200) return Drawn::nothing;
    std::seed_seq seed{position_.batch, std::int64_t{rank_}};
    std::mt19937_64 random(seed);
    std::normal_distribution<double> normal;
    for (auto& [x, y] : batch) {
      x = normal(random);
      y = (2 * x) + 1 + (0.1 * normal(random));
    }
    if (position_.batch == 60 && rank_ == 0) batch[3].second = std::nan("");
    return Drawn::batch;
  }

  std::vector<std::pair<double, double>> batch = std::vector<std::pair<double, double>>(32);

 private:
  const Position& position_;
  int rank_;
};

// Tells the other ranks when this one leaves, also by an exception, so that they do not wait.
struct Farewell {
  ~Farewell() { guard.leave(); }
  Guard& guard;
};

void train() {
  MpiCommunicator communicator;
  LineAdapter adapter(communicator);
  GuardedRun run(communicator, adapter, {.directory = "run"},
                 {.checkpoint_every = 50, .snapshot_every = 10});
  const Farewell farewell{run.guard()};
  Points points(run.guard().position(), communicator.rank());
  run.start();
  run.begin_loop();
  while (run.next_batch(points)) {
    adapter.forward_backward(points.batch);
    const Verdict verdict = run.step();
    if (verdict.batch == 120) adapter.weights()[0] = 100;  // stands in for a bad update
  }
  if (communicator.rank() == 0)
    std::cout << "slope " << adapter.weights()[0] << ", offset " << adapter.weights()[1] << '\n';
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
