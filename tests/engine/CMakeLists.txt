spikeguard_test_program(engine_tests *.cpp)
target_link_libraries(engine_tests PRIVATE spikeguard_internals spikeguard_test_main)
# Two suites take half of the time, so they run beside the rest.
add_test(NAME engine_restarts
         COMMAND engine_tests --run_test=guard_restart,restore_points_in_memory)
add_test(NAME engine
         COMMAND engine_tests "--run_test=!guard_restart" "--run_test=!restore_points_in_memory")
# The linker takes the first copy of each template. From an unoptimised test, it would slow the
# engine's own JSON and containers down too, which under the sanitizers costs minutes.
if(SPIKEGUARD_SANITIZE)
  target_compile_options(engine_tests PRIVATE -O1)
endif()
