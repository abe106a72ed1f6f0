#include "run_command.hpp"

int main(int argc, char** argv) { return spikeguard::run_command({argv + 1, argv + argc}); }
