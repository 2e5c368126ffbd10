find_package(OpenMP REQUIRED COMPONENTS CXX)
target_link_libraries(foveal PRIVATE OpenMP::OpenMP_CXX)
target_sources(foveal PRIVATE backend.cpp machine.cpp plan.cpp shared_runs.cpp)

# Each file in isa/ builds all of kernels/ for one instruction set.
function(add_instruction_set name)
  target_sources(foveal PRIVATE isa/${name}.cpp)
  set_property(SOURCE isa/${name}.cpp TARGET_DIRECTORY foveal PROPERTY COMPILE_OPTIONS -fno-math-errno ${ARGN})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
endif()
