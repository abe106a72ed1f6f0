# It counts the allocations of the whole process, so it is a program of its own.
spikeguard_test_program(detector_endurance_tests endurance_test.cpp)
target_link_libraries(detector_endurance_tests PRIVATE spikeguard_internals spikeguard_test_main)
target_compile_definitions(detector_endurance_tests PRIVATE
  SPIKEGUARD_LONG_RUN=$<IF:$<BOOL:${SPIKEGUARD_SANITIZE}>,1000000,100000000>)
add_test(NAME detector_endurance COMMAND detector_endurance_tests)
