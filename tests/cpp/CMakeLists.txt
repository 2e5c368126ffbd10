add_executable(prefill_decode ${PROJECT_SOURCE_DIR}/examples/prefill_decode.cpp)
target_link_libraries(prefill_decode PRIVATE foveal)
add_test(NAME example COMMAND prefill_decode)

include(manual.cmake)

# A sanitized library links only into sanitized programs.
if(NOT FOVEAL_SANITIZE)
  add_test(NAME package
           COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples
                   -DCOMPILER=${CMAKE_CXX_COMPILER} -DC_COMPILER=${CMAKE_C_COMPILER} -DLIBDIR=${CMAKE_INSTALL_LIBDIR}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
endif()

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(reason "GoogleTest was not found, so the C++ unit tests are skipped")
  message(NOTICE ${reason})
  add_test(NAME unit_tests_need_googletest COMMAND ${CMAKE_COMMAND} -E echo ${reason})
  set_tests_properties(unit_tests_need_googletest PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

add_library(foveal_random_calls STATIC random_cache.cpp random_call.cpp random_options.cpp)
target_link_libraries(foveal_random_calls PUBLIC foveal_internal GTest::gtest)
target_compile_options(foveal_random_calls PRIVATE -O1)

find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(foveal_tests ${sources} ../compile/sass.cpp)
target_link_libraries(foveal_tests PRIVATE foveal_random_calls GTest::gtest_main OpenMP::OpenMP_CXX)
target_compile_options(foveal_tests PRIVATE -O1)  # the tests take longer to optimise than to run
if(FOVEAL_SANITIZE)  # GCC then finds uninitialised reads in <regex> that are not there
  target_compile_options(foveal_tests PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
add_test(NAME unit_tests COMMAND foveal_tests --gtest_brief=1)

# The C API's objects in place of its library, which has a Foveal of its own that the fuzzer's GPU cannot reach.
file(GLOB sources CONFIGURE_DEPENDS fuzz/*.cpp)
add_executable(foveal_fuzz ${sources} $<TARGET_OBJECTS:foveal_c>)
target_link_libraries(foveal_fuzz PRIVATE foveal_random_calls)
if(FOVEAL_SANITIZE)
  add_test(NAME fuzz COMMAND foveal_fuzz 0 700)
else()  # only a sanitizer sees most of what it finds
  set_target_properties(foveal_fuzz PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
