// The shipped file, compiled for the host against the emulator's <cuda_runtime.h>.
#include "scan/cuda/cuda_scan.cu"
