# The plugins' logic, which needs nothing of TensorRT.
file(GLOB sources CONFIGURE_DEPENDS *.cpp plugin/*.cpp gpt/*.cpp)
add_library(foveal_plugins STATIC ${sources})
target_link_libraries(foveal_plugins PUBLIC foveal_internal ${CMAKE_DL_LIBS})
target_include_directories(foveal_plugins PUBLIC .)
target_include_directories(foveal_plugins SYSTEM PUBLIC ${FOVEAL_CUDA_INCLUDE_DIR})
