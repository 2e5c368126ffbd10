# libfoveal.so: the whole library, with only the C API visible.
add_library(foveal_c SHARED boundary.cpp calls.cpp tables.cpp)
add_library(foveal::foveal_c ALIAS foveal_c)
target_link_libraries(foveal_c PRIVATE foveal_internal)
target_include_directories(foveal_c PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_definitions(foveal_c PRIVATE FOVEAL_VERSION="${PROJECT_VERSION}")
# It is never unloaded, since OpenMP's threads and the driver's callbacks outlive a dlclose.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(foveal_c PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(foveal_c PROPERTIES OUTPUT_NAME foveal VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
