#pragma once

#include <memory>

#include "bindings.hpp"
#include "spikeguard/communicator.hpp"
#include "spikeguard/gradients.hpp"

namespace spikeguard::python {

/// The engine's interfaces, carried out by the Python classes of the same names. They are used with
/// the interpreter's lock held. None stands for a single process.
std::unique_ptr<Communicator> communicator_from(nb::object communicator);
std::unique_ptr<Gradients> gradients_from(nb::object gradients);

}  // namespace spikeguard::python
