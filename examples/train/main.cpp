#include <chrono>
#include <cstdio>
#include <exception>

#include "cli/flags.hpp"
#include "spikeguard/detail/adapter.hpp"
#include "spikeguard/mpi.hpp"
#include "training.hpp"

namespace {

constexpr const char* program = "spikeguard-train";

int run(const example::Settings& settings, spikeguard::MpiCommunicator& communicator) {
  spikeguard::detail::require_same_options(communicator, shared_settings(settings));
  if (!settings.help.empty()) {
    if (communicator.rank() == 0) std::fputs(settings.help.c_str(), stdout);
  } else if (settings.reproduce) {
    spikeguard::detail::on_rank_zero(communicator, [&] {
      run_reproduction(settings);
      return std::string();
    });
  } else {
    try {
      run_training(settings, communicator, communicator.local_rank());
    } catch (const spikeguard::TrainingSpikeException& raised) {
      // Its events have been reported already.
      if (raised.verdict().events.empty()) throw;
      if (communicator.rank() == 0) {
        std::fprintf(stderr, "%s: the guard stopped all ranks at batch %lld\n", program,
                     static_cast<long long>(raised.verdict().batch));
      }
      return spikeguard::exit_stopped_by_guard;
    }
  }
  return spikeguard::exit_done;
}

int run_job(int argc, char** argv) {
  // A bad flag is held back until the ranks can hear of it together.
  example::Settings settings;
  std::exception_ptr bad_flag;
  try {
    settings = example::parse_settings(argc, argv);
  } catch (const spikeguard::InputError&) {
    bad_flag = std::current_exception();
  }
  spikeguard::MpiOptions mpi{.deadline = std::chrono::duration<double>(settings.deadline)};
  if (settings.deadline == 0) mpi.deadline.reset();
  spikeguard::MpiCommunicator communicator(mpi);
  const auto body = [&] {
    spikeguard::detail::on_every_rank(communicator, [&] {
      if (bad_flag) std::rethrow_exception(bad_flag);
    });
    return run(settings, communicator);
  };
  const int code = spikeguard::exit_code_of(program, body, communicator.rank() == 0);
  // mpirun kills the job at the first failing exit, which could cut off rank 0's message.
  communicator.all_gather({});
  return code;
}

}  // namespace

int main(int argc, char** argv) {
  example::hold_stop_signal();
  return spikeguard::exit_code_of(program, [&] { return run_job(argc, argv); });
}
