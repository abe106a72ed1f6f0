#include <new>
#include <optional>
#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "spikeguard/detail/export.hpp"
#include "spikeguard/errors.hpp"

// The engine's interfaces for saving and restoring, carried out by Python objects.
namespace spikeguard::python {
namespace {

// A KeyboardInterrupt or SystemExit. It is no std::exception, so the engine lets it pass.
struct Interruption {
  std::shared_ptr<nb::python_error> error;
};

// The engine tells the other ranks of an error in these calls, so it needs one line and its kind.
template <class Work>
auto with_plain_errors(Work work) {
  try {
    return work();
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) {
      throw Interruption{std::make_shared<nb::python_error>(std::move(error))};
    }
    const nb::module_ errors = nb::module_::import_("spikeguard._errors");
    const std::string text = nb::str(error.value()).c_str();
    if (error.matches(errors.attr("InputError"))) throw InputError(text);
    if (error.matches(errors.attr("Error"))) throw Error(text);
    throw Error(nb::cast<std::string>(error.type().attr("__name__")) + ": " + text);
  }
}

// It must not outlive the call that it is lent to.
nb::object lent_memory(const char* bytes, std::size_t size, int access) {
  return nb::steal(
      PyMemoryView_FromMemory(const_cast<char*>(bytes), static_cast<Py_ssize_t>(size), access));
}

const char* name_of(detail::Scope scope) {
  if (scope == detail::Scope::all) return "all";
  return scope == detail::Scope::rest ? "rest" : "trained";
}

class PythonSource final : public detail::StateSource {
 public:
  explicit PythonSource(nb::object target) : target_(std::move(target)) {}

  std::vector<detail::StoredTensor> tensors() override {
    using Sizes = std::vector<std::int64_t>;
    std::vector<detail::StoredTensor> tensors;
    for (const nb::handle each : target_.attr("tensors")()) {
      tensors.push_back({.name = nb::cast<std::string>(each["name"]),
                         .type = nb::cast<std::string>(each["type"]),
                         .shape = nb::cast<Sizes>(each["shape"]),
                         .bytes = nb::cast<std::uint64_t>(each["bytes"]),
                         .is_trained = nb::cast<bool>(each["is_trained"]),
                         .weight_names = nb::cast<std::vector<std::string>>(each["weight_names"]),
                         .whole_shape = nb::cast<Sizes>(each["whole_shape"]),
                         .offsets = nb::cast<Sizes>(each["offsets"])});
    }
    return tensors;
  }
  std::string outline() override { return string_of(target_.attr("outline")); }
  void read(std::size_t tensor, std::uint64_t offset, std::span<char> bytes) override {
    with_plain_errors([&] {
      target_.attr("read")(tensor, offset, lent_memory(bytes.data(), bytes.size(), PyBUF_WRITE));
    });
  }

 private:
  nb::object target_;
};

class PythonTarget final : public detail::StateTarget {
 public:
  explicit PythonTarget(nb::object target) : target_(std::move(target)) {}

  // PyTorch warns of memory that is marked read-only, though it is only read.
  void write(std::size_t tensor, std::uint64_t offset, std::string_view bytes) override {
    with_plain_errors([&] {
      target_.attr("write")(tensor, offset, lent_memory(bytes.data(), bytes.size(), PyBUF_WRITE));
    });
  }
  void finish() override { target_.attr("finish")(); }

 private:
  nb::object target_;
};

class PythonState final : public detail::TrainingState {
 public:
  explicit PythonState(nb::handle target) : target_(target) {}

  std::unique_ptr<detail::StateSource> begin_save(detail::Scope scope) override {
    return std::make_unique<PythonSource>(target_.attr("begin_save")(name_of(scope)));
  }
  std::unique_ptr<detail::StateTarget> begin_load(std::string_view outline,
                                                  detail::Origin origin) override {
    return std::make_unique<PythonTarget>(
        target_.attr("begin_load")(to_bytes(outline), origin.rank_count));
  }
  void load_whole(const detail::WholeState& state, detail::Origin origin) override {
    target_.attr("load_whole")(to_bytes(state.shared), to_bytes(state.own), origin.rank_count);
  }
  std::uint64_t prepare_snapshot(detail::Scope scope) override {
    return nb::cast<std::uint64_t>(target_.attr("prepare_snapshot")(name_of(scope)));
  }
  bool take_snapshot(int slot) override {
    const nb::object seen = with_plain_errors([&] { return target_.attr("take_snapshot")(slot); });
    if (seen.is_none()) throw std::bad_alloc();
    return nb::cast<bool>(seen);
  }
  void load_snapshot(int slot, bool in_place) override {
    target_.attr("load_snapshot")(slot, in_place);
  }
  void free_snapshot(int slot) override { target_.attr("free_snapshot")(slot); }
  std::map<std::string, double> settings() override {
    return nb::cast<std::map<std::string, double>>(target_.attr("settings")());
  }
  bool change_setting(const std::string& name, double value) override {
    return nb::cast<bool>(target_.attr("change_setting")(name, value));
  }

 private:
  nb::handle target_;
};

class PythonStore final : public CheckpointStore {
 public:
  explicit PythonStore(nb::handle target) : target_(target) {}

  std::vector<std::int64_t> batches() override {
    return with_plain_errors([&] {
      std::vector<std::int64_t> batches;
      for (const nb::handle batch : target_.attr("batches")()) {
        batches.push_back(nb::cast<std::int64_t>(nb::int_(batch)));
      }
      return batches;
    });
  }
  std::future<void> save(std::int64_t batch, std::string_view state) override {
    nb::object future =
        with_plain_errors([&] { return target_.attr("save")(batch, to_bytes(state)); });
    if (!nb::hasattr(future, "result")) return {};
    return std::async(std::launch::deferred, [future = std::move(future)] {
      with_plain_errors([&] { future.attr("result")(); });
    });
  }
  std::string read(std::int64_t batch) override {
    return with_plain_errors([&] { return string_of(nb::bytes(target_.attr("read")(batch))); });
  }
  void load(std::int64_t batch) override {
    with_plain_errors([&] { target_.attr("load")(batch); });
  }
  void remove(std::int64_t batch) override {
    with_plain_errors([&] { target_.attr("remove")(batch); });
  }

 private:
  nb::handle target_;
};

void translate_interruption(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interruption& interruption) {
    interruption.error->restore();
  }
}

}  // namespace

std::unique_ptr<detail::TrainingState> training_state_of(nb::handle state) {
  return std::make_unique<PythonState>(state);
}

std::unique_ptr<CheckpointStore> store_of(nb::handle store) {
  return std::make_unique<PythonStore>(store);
}

void bind_state(nb::module_& module) {
  nb::register_exception_translator(translate_interruption);
  module.def("are_other_samples", &detail::are_other_samples);
  module.def("read_checkpoint_section",
             [](const std::filesystem::path& file, const std::string& section) {
               return to_bytes(detail::read_checkpoint_section(file, section));
             });
}

}  // namespace spikeguard::python
