cmake_minimum_required(VERSION 3.22)
project(foveal VERSION 0.1.0 DESCRIPTION "Attention for inference" LANGUAGES CXX)

option(FOVEAL_PYTHON "Build the Python extension, as pip always does" OFF)
option(FOVEAL_TESTS "Build the C++ tests, the kernel compile check and the GPU emulator" OFF)
option(FOVEAL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FOVEAL_WERROR "Treat compiler warnings as errors" OFF)
set(FOVEAL_TENSORRT_INCLUDE_DIR "" CACHE PATH "The folder of TensorRT's headers, with which its plugins are built")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra $<$<BOOL:${FOVEAL_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # it fires on a literal plus a std::string
endif()
if(FOVEAL_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/core/*.cpp src/reference/*.cpp)
add_library(foveal STATIC ${sources})
add_library(foveal::foveal ALIAS foveal)
target_compile_features(foveal PUBLIC cxx_std_20)
target_include_directories(foveal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)

# For the binding and the tests, which also use the headers under src/.
add_library(foveal_internal INTERFACE)
target_link_libraries(foveal_internal INTERFACE foveal)
target_include_directories(foveal_internal INTERFACE src)

add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
include(cmake/install.cmake)

if(FOVEAL_TESTS OR FOVEAL_TENSORRT_INCLUDE_DIR)
  add_subdirectory(tensorrt)
endif()

if(FOVEAL_PYTHON OR SKBUILD)
  add_subdirectory(python)
endif()

if(FOVEAL_TESTS)
  enable_testing()
  # Tests open the NVRTC that came with its header, from a wheel or from a toolkit.
  list(APPEND CMAKE_BUILD_RPATH ${FOVEAL_NVRTC_INCLUDE_DIR}/../lib ${FOVEAL_NVRTC_INCLUDE_DIR}/../lib64)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/tensorrt)
  add_subdirectory(tests/startup)
  if(NOT FOVEAL_SANITIZE)
    add_subdirectory(tests/compile)
    add_subdirectory(tests/emulator)
  endif()
endif()
