# A project in C alone, which uses an installed Foveal.
cmake_minimum_required(VERSION 3.22)
project(foveal_c_example LANGUAGES C)

find_package(foveal REQUIRED)

add_executable(paged_decode paged_decode.c)
target_link_libraries(paged_decode PRIVATE foveal::foveal_c m)
