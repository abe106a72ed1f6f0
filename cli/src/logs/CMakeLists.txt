find_package(ZLIB REQUIRED)
find_path(SPIKEGUARD_RAPIDJSON_INCLUDE_DIR rapidjson/document.h REQUIRED)
# Debian's RE2 has no CMake package.
find_package(re2 CONFIG QUIET)
if(NOT TARGET re2::re2)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(RE2 REQUIRED IMPORTED_TARGET GLOBAL re2)
  add_library(re2::re2 ALIAS PkgConfig::RE2)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp formats/*.cpp)
add_library(spikeguard_logs STATIC ${sources})
spikeguard_target(spikeguard_logs)
# These files are small beside the headers that they share.
set_target_properties(spikeguard_logs PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 14)
target_include_directories(spikeguard_logs PUBLIC ..)
target_include_directories(spikeguard_logs SYSTEM PRIVATE ${SPIKEGUARD_RAPIDJSON_INCLUDE_DIR})
target_link_libraries(spikeguard_logs PUBLIC spikeguard_internals PRIVATE re2::re2 ZLIB::ZLIB)
