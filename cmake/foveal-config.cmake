include(CMakeFindDependencyMacro)
if(CMAKE_CXX_COMPILER_LOADED)  # a project in C can use only foveal::foveal_c, which needs nothing else
  find_dependency(OpenMP COMPONENTS CXX)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/foveal-targets.cmake)
