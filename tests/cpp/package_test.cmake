# Installs BUILD, moves the installation, and builds and runs EXAMPLES against it as a project of its own.
set(folder ${BUILD}/package_test)
file(REMOVE_RECURSE ${folder})

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${folder}/installed)
file(RENAME ${folder}/installed ${folder}/moved)
run(${CMAKE_COMMAND} -S ${EXAMPLES} -B ${folder}/build -DCMAKE_PREFIX_PATH=${folder}/moved
    -DCMAKE_CXX_COMPILER=${COMPILER})
run(${CMAKE_COMMAND} --build ${folder}/build)
run(${folder}/build/prefill_decode)

run(${CMAKE_COMMAND} -S ${EXAMPLES}/c -B ${folder}/build_c -DCMAKE_PREFIX_PATH=${folder}/moved
    -DCMAKE_C_COMPILER=${C_COMPILER})
run(${CMAKE_COMMAND} --build ${folder}/build_c)
run(${folder}/build_c/paged_decode)

find_program(pkg_config pkg-config)
if(NOT pkg_config)
  message(NOTICE "pkg-config was not found, so foveal.pc is not tested")
  return()
endif()
set(ENV{PKG_CONFIG_PATH} ${folder}/moved/${LIBDIR}/pkgconfig)
set(ENV{LD_LIBRARY_PATH} ${folder}/moved/${LIBDIR})
execute_process(COMMAND ${pkg_config} --cflags --libs foveal OUTPUT_VARIABLE flags COMMAND_ERROR_IS_FATAL ANY)
separate_arguments(flags UNIX_COMMAND "${flags}")
run(${C_COMPILER} -std=c99 ${EXAMPLES}/c/paged_decode.c ${flags} -lm -o ${folder}/with_pkg_config)
run(${folder}/with_pkg_config)
