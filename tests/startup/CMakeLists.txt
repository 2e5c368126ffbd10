find_package(GTest QUIET)
if(NOT GTest_FOUND)
  return()  # tests/cpp reports it
endif()

add_executable(foveal_startup_tests startup_test.cpp)
target_include_directories(foveal_startup_tests SYSTEM PRIVATE ${FOVEAL_CUDA_INCLUDE_DIR})
target_link_libraries(foveal_startup_tests PRIVATE foveal_random_calls GTest::gtest_main)
target_compile_options(foveal_startup_tests PRIVATE -O1)
target_link_options(foveal_startup_tests PRIVATE LINKER:--wrap=dlopen)

# Each has the real library's name, in a folder of its own.
function(add_stub name library version)
  add_library(${name} SHARED ${name}.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${FOVEAL_CUDA_INCLUDE_DIR} ${FOVEAL_NVRTC_INCLUDE_DIR})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ${library} SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY ${name})
  string(TOUPPER ${name} macro)
  target_compile_definitions(foveal_startup_tests PRIVATE ${macro}="$<TARGET_FILE:${name}>")
  add_dependencies(foveal_startup_tests ${name})
endfunction()
add_stub(stub_driver cuda 1)
add_stub(stub_old_driver cuda 1)
add_stub(stub_nvrtc nvrtc 13)

# The libraries are opened once, so each test is a process.
include(GoogleTest)
gtest_discover_tests(foveal_startup_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
