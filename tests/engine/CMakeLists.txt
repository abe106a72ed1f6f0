spikeguard_test_program(engine_tests *.cpp)
target_link_libraries(engine_tests PRIVATE spikeguard_internals spikeguard_test_main)
add_test(NAME engine COMMAND engine_tests)
# The linker takes the first copy of each template. From an unoptimised test, it would slow the
# engine's own JSON and containers down too, which under the sanitizers costs minutes.
if(SPIKEGUARD_SANITIZE)
  target_compile_options(engine_tests PRIVATE -O1)
endif()
