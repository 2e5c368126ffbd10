# The C API, used from strict C99. tests/python/test_c_api.py compares its results with Python's.
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
add_compile_options(-pedantic)
link_libraries(foveal::foveal_c m)

add_executable(paged_decode ${PROJECT_SOURCE_DIR}/examples/c/paged_decode.c)
add_test(NAME c_example COMMAND paged_decode)

add_executable(c_refusals refusals.c)
add_test(NAME c_refusals COMMAND c_refusals)

include(../manual.cmake)
read_manual(c.md c)
add_executable(c_manual ${CMAKE_CURRENT_BINARY_DIR}/manual.c)
add_test(NAME c_manual COMMAND c_manual)
