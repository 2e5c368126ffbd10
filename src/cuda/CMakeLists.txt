# The CUDA backend links no CUDA library. It needs two headers, from NVIDIA's wheels or else from a toolkit.
# The wheels go first, since Python compiles with their NVRTC and a distribution's toolkit may be too old.
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                  OUTPUT_VARIABLE python_path)
endif()
foreach(header cuda nvrtc)
  string(TOUPPER FOVEAL_${header}_INCLUDE_DIR folder)
  find_path(${folder} ${header}.h
            HINTS ${CUDAToolkit_ROOT} ${python_path} ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
            PATH_SUFFIXES include nvidia/cu13/include nvidia/cuda_runtime/include nvidia/cuda_nvrtc/include)
  if(NOT ${folder})
    message(FATAL_ERROR "${header}.h was not found. Set CUDA_HOME to a toolkit of version 12 or 13, or run "
                        "`pip install nvidia-cuda-runtime nvidia-cuda-nvrtc` and set Python_EXECUTABLE.")
  endif()
  target_include_directories(foveal SYSTEM PRIVATE ${${folder}})
endforeach()

# Kernels are compiled at run time, so the library carries their headers as strings.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     ${PROJECT_SOURCE_DIR}/src/rules/*.h device/* kernels/*/variant.h kernels/*.cuh)
set(entries "")
foreach(header ${headers})
  file(READ ${PROJECT_SOURCE_DIR}/src/${header} text)
  string(APPEND entries "{\"${header}\", R\"embedded(${text})embedded\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${header})
endforeach()
file(CONFIGURE OUTPUT kernel_headers.inc CONTENT "@entries@" @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(foveal PRIVATE ${sources})
target_include_directories(foveal PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(foveal PRIVATE ${CMAKE_DL_LIBS})
