#include <exception>

#include "bindings.hpp"

namespace spikeguard::python {
namespace {

void set_python_error(const char* name, const Error& error) {
  const nb::object type = nb::module_::import_("spikeguard._errors").attr(name);
  PyErr_SetObject(type.ptr(), to_text(error.what()).ptr());
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    set_python_error("InputError", error);
  } catch (const RankFailure& error) {
    set_python_error("RankFailure", error);
  } catch (const Error& error) {
    set_python_error("Error", error);
  }
}

}  // namespace
}  // namespace spikeguard::python

NB_MODULE(_engine, module) {
  using namespace spikeguard::python;
  // A training script's objects often outlive the interpreter's last collection.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  module.attr("version") = SPIKEGUARD_VERSION;
  bind_analysis(module);
  bind_detector(module);
  bind_files(module);
  bind_guard(module);
}
