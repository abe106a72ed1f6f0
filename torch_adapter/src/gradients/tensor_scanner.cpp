#include "gradients/tensor_scanner.hpp"
