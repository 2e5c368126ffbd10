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
