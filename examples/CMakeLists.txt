# A project of its own, which uses an installed Foveal.
cmake_minimum_required(VERSION 3.22)
project(foveal_examples LANGUAGES CXX)

find_package(foveal REQUIRED)

add_executable(prefill_decode prefill_decode.cpp)
target_link_libraries(prefill_decode PRIVATE foveal::foveal)
