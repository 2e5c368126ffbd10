find_package(Threads REQUIRED)
find_program(FOVEAL_NVDISASM nvdisasm HINTS ${FOVEAL_NVRTC_INCLUDE_DIR}/../bin)

add_executable(foveal_compile_check main.cpp problems.cpp sass.cpp)
target_link_libraries(foveal_compile_check PRIVATE foveal_internal Threads::Threads)
target_compile_definitions(foveal_compile_check PRIVATE
  KERNEL_CACHE="${CMAKE_CURRENT_BINARY_DIR}/kernels"
  NVDISASM="$<$<BOOL:${FOVEAL_NVDISASM}>:${FOVEAL_NVDISASM}>")
target_compile_options(foveal_compile_check PRIVATE -O1)  # its time goes to NVRTC

add_test(NAME kernels_compile_sample COMMAND foveal_compile_check --sample)
add_test(NAME kernels_compile COMMAND foveal_compile_check)
set_tests_properties(kernels_compile_sample kernels_compile PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(kernels_compile PROPERTIES LABELS slow)
