// A whole verdict on the loss, beside the least that any agreement takes. Run it under mpirun.

#include <stdexcept>

#include "paired.hpp"
#include "spikeguard/guard.hpp"
#include "spikeguard/mpi.hpp"
#include "workloads.hpp"

namespace {

void polled_all_reduce(double value) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
  for (int done = 0; done == 0;) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

}  // namespace

int main() try {
  using namespace spikeguard::bench;
  spikeguard::MpiCommunicator world;
  spikeguard::Guard guard(world, {});
  HealthyLoss loss(world.rank());
  const auto verdict = [&] {
    guard.observe(loss.next());
    if (!guard.check().applied) throw std::runtime_error("a healthy batch was not applied");
  };
  const Paired result = time_paired(verdict, [&] { polled_all_reduce(loss.next()); }, 501, 100);
  if (world.rank() == 0) {
    print_result("verdict_vs_allreduce", std::to_string(world.size()) + " ranks", result);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
