spikeguard_test_program(engine_tests *.cpp)
target_link_libraries(engine_tests PRIVATE spikeguard_internals spikeguard_test_main)
add_test(NAME engine COMMAND engine_tests)
