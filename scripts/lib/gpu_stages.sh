#!/usr/bin/env bash
# The stages of scripts/check-gpu, within its pack: gpu_stages.sh cuda|cpu [STAGE...]
# The checks run side by side, and the benchmarks after them alone. The logs stay in CHECK_GPU_LOGS.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/../.."
device=$1
checks=(libtorch ranks compile kernels steps scaler graphs snapshots recover waits)
shift
[ $# -gt 0 ] || set -- "${checks[@]}" benchmarks

out=$PWD/out
logs=${CHECK_GPU_LOGS:-$out}
site=$out/site
cores=$(nproc)
export PYTHONPATH=$site PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1 SPIKEGUARD_TEST_DEVICE=$device
includes=(-I engine/include -I engine/src -I tests -I benchmarks)
nvcc=(nvcc --options-file engine/src/scan/cuda/nvcc.options "${includes[@]}")

fail() {
  printf 'check-gpu: %s\n' "$*" >&2
  exit 1
}

# The checks of a GPU take four minutes at most, so that a hang leaves time to show the others.
limited() { timeout --kill-after 10 "$([ "$device" = cuda ] && echo 240 || echo 1200)" "$@"; }

prepare() {
  rm -rf "$out"
  mkdir -p "$site" "$logs"
  for wheel in packed/*.whl; do python3 -m zipfile -e "$wheel" "$site"; done
  python3 -c '
import sys, torch
from spikeguard import Guard
is_gpu = sys.argv[1] == "cuda"
if is_gpu and not torch.cuda.is_available():
    sys.exit("PyTorch finds no GPU")
print("Python", sys.version.split()[0], "and PyTorch", torch.__version__, "on",
      torch.cuda.get_device_name() if is_gpu else "the CPU")' "$device" || fail "no stage was run"
}

run_pytest() {
  limited python3 -m pytest -q --tb=short -p no:cacheprovider --disable-plugin-autoload \
    --rootdir tests/gpu --basetemp "$out/tmp-$stage" --junit-xml "$out/$stage.xml" "tests/gpu/$1"
  ! grep -q '<skipped' "$out/$stage.xml" || fail "a test was skipped"
}

stage_ranks() { run_pytest test_device_ranks.py; }
stage_compile() { run_pytest test_device_compile.py::TestCompile; }
stage_graphs() { run_pytest test_device_compile.py::TestGraphs; }
stage_steps() { run_pytest test_device_steps.py::TestSteps; }
stage_scaler() { run_pytest test_device_steps.py::TestScaler; }
stage_snapshots() { run_pytest test_device_steps.py::TestSnapshots; }
stage_recover() { run_pytest test_device_steps.py::TestRecover; }
stage_waits() { run_pytest test_device_waits.py; }

build_kernels() {
  [ -f "$out/scan.o" ] || "${nvcc[@]}" -c engine/src/scan/cuda/cuda_scan.cu -o "$out/scan.o"
}

stage_kernels() {
  local source=tests/engine/cuda
  build_kernels
  "${nvcc[@]}" "$source"/kernel_checks.cpp "$out/scan.o" -o "$out/kernel_checks"
  if [ "$device" = cpu ]; then
    c++ -std=c++20 -O1 -fno-strict-aliasing -I "$source"/emulator "${includes[@]}" \
      "$source"/kernel_checks.cpp "$source"/emulator/*.cpp -o "$out/kernel_checks"
  fi
  limited "$out/kernel_checks"
}

# The engine's own libraries, and the C++ runtime that it was built for, are in the wheel.
stage_libtorch() {
  local torch libraries=$site/spikeguard/_bin/_lib folder
  torch=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
  mkdir "$out/adapter"
  for folder in torch_adapter/src/{gradients,loop,probes,state} tests/gpu; do
    printf '#include "%s"\n' "$PWD/$folder"/*.cpp >"$out/adapter/${folder##*/}.cpp"
  done
  printf '%s\n' "$out"/adapter/*.cpp | xargs -d '\n' -P "$cores" -I {} \
    c++ -std=c++20 -DNDEBUG -w "${includes[@]}" -I torch_adapter/include -I torch_adapter/src \
    -I "$torch/include" -I "$torch/include/torch/csrc/api/include" -c {} -o {}.o
  c++ "$out"/adapter/*.o packed/libspikeguard_engine.a "$libraries"/lib{fmt,stdc++}.so* \
    "$site"/spikeguard/_lib/libhwy.so* -l:libz.so.1 -fopenmp \
    -L "$(dirname "$(realpath "$(type -P nvcc)")")/../lib64" -lcudart_static \
    -Wl,--no-as-needed "$torch"/lib/lib{torch,torch_cpu,c10}.so -Wl,--allow-shlib-undefined \
    -Wl,--disable-new-dtags,-rpath,"$torch/lib:$libraries:$site/spikeguard/_lib" -o "$out/libtorch"
  limited "$out/libtorch" "$device"
}

stage_benchmarks() {
  build_kernels
  "${nvcc[@]}" tests/engine/cuda/bandwidth.cu "$out/scan.o" -o "$out/bandwidth"
  if [ "$device" = cuda ]; then limited "$out/bandwidth"; fi
  limited python3 benchmarks/whole_step.py "$device" >"$out/figures"
  python3 benchmarks/run.py --show "$out/figures"
}

# In a shell of its own, since inside `if` or `||` a function would go on after a failed command.
start() {
  (
    stage=$1 SECONDS=0
    trap 'echo "$([ $? = 0 ] && echo passed || echo FAILED) in $SECONDS s" >"$out/$stage.end"' EXIT
    "stage_$stage"
  ) >"$logs/$1.log" 2>&1 &
}

for stage; do
  declare -F "stage_$stage" >/dev/null || fail "'$stage' is not one of: ${checks[*]} benchmarks"
done
prepare
for stage; do
  if [ "$stage" = benchmarks ]; then continue; fi
  while [ "$(jobs -rp | wc -l)" -ge "$cores" ]; do wait -n || true; done
  start "$stage"
done
wait
if [[ " $* " = *" benchmarks "* ]]; then
  start benchmarks
  wait
fi

status=0
for stage; do
  if ! grep -qs ^passed "$out/$stage.end"; then
    status=1
    printf '== %s\n%s\n' "$stage" "$(tail -n 30 "$logs/$stage.log")"
  elif [ "$stage" = benchmarks ]; then
    cat "$logs/$stage.log"
  fi
done
for stage; do printf '%-11s %s\n' "$stage" "$(cat "$out/$stage.end" || echo FAILED)"; done
if [ "$device" = cpu ]; then echo "That was a rehearsal: nothing ran on a GPU."; fi
[ $status = 0 ]
