# The CPU backend's tests, cross-compiled for 64-bit Arm and run under QEMU. The names are those of Debian's packages.
cmake_minimum_required(VERSION 3.22)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu)  # ARMv8.0, the oldest
set(CMAKE_BUILD_TYPE Release)
project(foveal_arm LANGUAGES CXX)

add_subdirectory(../.. foveal)

set(googletest /usr/src/googletest/googletest)
add_executable(arm_tests ../cpp/cpu_test.cpp ../cpp/cpu_eight_bit_test.cpp ../cpp/known_values_test.cpp
                         ../cpp/random_cache.cpp ../cpp/random_call.cpp ../cpp/random_options.cpp
                         ${googletest}/src/gtest-all.cc ${googletest}/src/gtest_main.cc)
find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(arm_tests PRIVATE foveal_internal OpenMP::OpenMP_CXX)
target_include_directories(arm_tests SYSTEM PRIVATE ${googletest} ${googletest}/include)
target_compile_options(arm_tests PRIVATE -O1)
target_compile_definitions(arm_tests PRIVATE FOVEAL_SEED_STEP=11)

enable_testing()
foreach(shard 0 1)
  add_test(NAME neon_${shard} COMMAND arm_tests)
  set_tests_properties(neon_${shard} PROPERTIES ENVIRONMENT
                       "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard};OMP_WAIT_POLICY=passive")
endforeach()
