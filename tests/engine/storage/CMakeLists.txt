spikeguard_test_program(run_log_driver run_log_driver.cpp)
target_link_libraries(run_log_driver PRIVATE spikeguard_internals)

if(TARGET spikeguard_logs)
  spikeguard_test_program(followed_run_test followed_run_test.cpp)
  target_link_libraries(followed_run_test PRIVATE
    spikeguard_internals spikeguard_logs spikeguard_test_main)
  add_test(NAME followed_run COMMAND followed_run_test)
endif()
