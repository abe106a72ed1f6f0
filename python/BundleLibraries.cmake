# Runs at install time. Copies the libraries that `built` loads, apart from the C library and those
# that match `left_out`, into `folder`/_lib, and makes the copy of `built` in `folder` look only there.
function(spikeguard_bundle built folder left_out)
  set(folder $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/${folder})
  file(MAKE_DIRECTORY ${folder}/_lib)
  # The loader's own answer: CMake's guess goes wrong where a system and conda both have a library.
  execute_process(COMMAND ldd ${built} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\t\n ]+ => /[^\n]+ \\(0x" entries "${listing}")
  foreach(entry IN LISTS entries)
    string(REGEX MATCH "([^ ]+) => (.+) \\(0x" entry "${entry}")
    set(name ${CMAKE_MATCH_1})
    set(path ${CMAKE_MATCH_2})
    if(NOT name MATCHES "^(/|ld|lib(c|m|dl|rt|pthread|z)\\.so)" AND NOT name MATCHES "${left_out}")
      file(COPY_FILE ${path} ${folder}/_lib/${name})
    endif()
  endforeach()
  cmake_path(GET built FILENAME name)
  file(RPATH_SET FILE ${folder}/${name} NEW_RPATH "$ORIGIN/_lib")
endfunction()
