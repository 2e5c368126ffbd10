# The GPU emulator. It uses only the library's headers, so it also builds on its own.
cmake_minimum_required(VERSION 3.22)
project(foveal_emulator LANGUAGES CXX)

if(FOVEAL_SANITIZE)
  return()  # it defines the sanitizers' call-outs itself
endif()

get_filename_component(root ../.. ABSOLUTE)
add_library(foveal_emulator SHARED
  barriers.cpp compiler.cpp copies.cpp fiber.cpp gpu.cpp math.cpp matrix.cpp memory.cpp report.cpp scheduler.cpp
  thread.cpp)
target_compile_features(foveal_emulator PRIVATE cxx_std_20)
target_include_directories(foveal_emulator PRIVATE twins ${root}/src ${root}/include)
target_compile_definitions(foveal_emulator PRIVATE
  FOVEAL_COMPILER="${CMAKE_CXX_COMPILER}"
  FOVEAL_TWINS="${CMAKE_CURRENT_SOURCE_DIR}/twins"
  FOVEAL_SOURCES="${root}/src"
  FOVEAL_KERNEL_CACHE="${CMAKE_CURRENT_BINARY_DIR}/kernels")
# A fortified longjmp refuses to change stacks.
target_compile_options(foveal_emulator PRIVATE -O3 -U_FORTIFY_SOURCE -fno-strict-aliasing -fno-semantic-interposition)
target_link_options(foveal_emulator PRIVATE -Wl,-Bsymbolic)
target_link_libraries(foveal_emulator PRIVATE ${CMAKE_DL_LIBS})
