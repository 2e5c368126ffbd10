find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(foveal_python NOMINSIZE NB_SUPPRESS_WARNINGS
                    binding/arrays.cpp binding/call.cpp binding/kernels.cpp binding/module.cpp
                    binding/shortcuts.cpp binding/tables.cpp)
target_link_libraries(foveal_python PRIVATE foveal_internal)
target_compile_definitions(foveal_python PRIVATE FOVEAL_VERSION="${PROJECT_VERSION}")
# A process may hold another copy of Foveal, whose functions must not stand in for these.
target_link_options(foveal_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(foveal_python PROPERTIES OUTPUT_NAME _core)

if(SKBUILD)
  install(TARGETS foveal_python LIBRARY DESTINATION foveal COMPONENT python)
else()
  # Beside the sources, so that PYTHONPATH=python is all that a developer needs.
  set_target_properties(foveal_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/foveal)
endif()

if(TARGET foveal_tensorrt)
  add_dependencies(foveal_python foveal_tensorrt)
  if(NOT SKBUILD)
    set_target_properties(foveal_tensorrt foveal_tensorrt_preload
                          PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/foveal)
  endif()
endif()
