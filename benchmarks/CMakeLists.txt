# scripts/bench builds and runs these. `spikeguard_benchmarks` builds them all.
add_custom_target(spikeguard_benchmarks)

function(spikeguard_benchmark name)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${ARGN})
  spikeguard_target(bench_${name})
  set_target_properties(bench_${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/benchmarks UNITY_BUILD OFF)
  target_include_directories(bench_${name} PRIVATE
    . ${PROJECT_SOURCE_DIR}/examples ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(bench_${name} PRIVATE spikeguard_detail)
  add_dependencies(spikeguard_benchmarks bench_${name})
endfunction()

find_package(Eigen3 REQUIRED NO_MODULE)
spikeguard_benchmark(detector detector.cpp)
target_link_libraries(bench_detector PRIVATE Eigen3::Eigen)

if(SPIKEGUARD_CLI)
  spikeguard_benchmark(growth growth.cpp)
  target_link_libraries(bench_growth PRIVATE spikeguard_logged_run)
  spikeguard_benchmark(rank_counts rank_counts.cpp)
  target_link_libraries(bench_rank_counts PRIVATE spikeguard_logs spikeguard_flags)
endif()

if(SPIKEGUARD_HAS_MPI)
  spikeguard_benchmark(verdict verdict.cpp)
  target_link_libraries(bench_verdict PRIVATE spikeguard::mpi)
endif()

if(SPIKEGUARD_HAS_TORCH)
  find_package(hwy CONFIG REQUIRED)
  spikeguard_benchmark(scan scan.cpp plain_read.cpp)
  set_source_files_properties(plain_read.cpp PROPERTIES COMPILE_FLAGS ${OpenMP_CXX_FLAGS})
  target_include_directories(bench_scan PRIVATE ${PROJECT_SOURCE_DIR}/torch_adapter/src)
  target_link_libraries(bench_scan PRIVATE spikeguard::torch hwy::hwy)

  spikeguard_benchmark(probes probes.cpp)
  target_compile_options(bench_probes PRIVATE -O1)
  target_link_libraries(bench_probes PRIVATE spikeguard::torch)
endif()

if(SPIKEGUARD_HAS_TORCH AND SPIKEGUARD_HAS_MPI)
  foreach(name IN ITEMS step memory restore_points)
    spikeguard_benchmark(${name} ${name}.cpp)
    target_compile_options(bench_${name} PRIVATE -O1)
    target_link_libraries(bench_${name} PRIVATE spikeguard::torch spikeguard::mpi)
  endforeach()
endif()
