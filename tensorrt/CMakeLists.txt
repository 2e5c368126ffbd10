# The plugins' logic, which needs nothing of TensorRT.
file(GLOB sources CONFIGURE_DEPENDS *.cpp plugin/*.cpp gpt/*.cpp)
add_library(foveal_plugins STATIC ${sources})
target_link_libraries(foveal_plugins PUBLIC foveal::foveal ${CMAKE_DL_LIBS})  # so nothing of src/ can be included
target_include_directories(foveal_plugins PUBLIC . PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# The kernels are compiled for a GPU at run time, so the library carries them as one string.
file(READ plugin/kernels.h common_kernels)
file(READ gpt/kernels.h gpt_kernels)
string(REGEX REPLACE "#pragma once|#include \"[^\"]*\"" "" kernels "${common_kernels}${gpt_kernels}")
file(CONFIGURE OUTPUT kernels.inc CONTENT "R\"embedded(@kernels@)embedded\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS plugin/kernels.h gpt/kernels.h)

if(NOT FOVEAL_TENSORRT_INCLUDE_DIR)
  return()
endif()

# TensorRT's headers include the CUDA runtime's, whose crt/ folder is a wheel of its own.
find_path(FOVEAL_CUDA_CRT_INCLUDE_DIR crt/host_defines.h HINTS ${FOVEAL_CUDA_INCLUDE_DIR} REQUIRED)
add_library(foveal_tensorrt_headers INTERFACE)
target_include_directories(foveal_tensorrt_headers SYSTEM INTERFACE
                           ${FOVEAL_TENSORRT_INCLUDE_DIR} ${FOVEAL_CUDA_INCLUDE_DIR} ${FOVEAL_CUDA_CRT_INCLUDE_DIR})
target_compile_options(foveal_tensorrt_headers INTERFACE -Wno-deprecated-declarations)  # as IPluginV2 is

# It links neither TensorRT nor CUDA, and stays loaded, since a captured graph may still name its kernels.
add_library(foveal_tensorrt SHARED shell/library.cpp shell/shell.cpp shell/v2.cpp shell/v3.cpp)
target_link_libraries(foveal_tensorrt PRIVATE foveal_plugins foveal_tensorrt_headers)
target_link_options(foveal_tensorrt PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/shell/exports.map LINKER:-z,nodelete)

add_library(foveal_tensorrt_preload SHARED shell/preload.cpp)
target_link_libraries(foveal_tensorrt_preload PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(foveal_tensorrt_preload PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
add_dependencies(foveal_tensorrt foveal_tensorrt_preload)

if(SKBUILD)
  install(TARGETS foveal_tensorrt foveal_tensorrt_preload LIBRARY DESTINATION foveal COMPONENT python)
else()
  install(TARGETS foveal_tensorrt foveal_tensorrt_preload)
endif()
