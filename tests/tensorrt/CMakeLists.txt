if(NOT FOVEAL_SANITIZE)
  add_library(foveal_plugin_probe SHARED tools/probe.cpp)
  target_link_libraries(foveal_plugin_probe PRIVATE foveal_plugins)
  target_link_options(foveal_plugin_probe PRIVATE -Wl,--exclude-libs,ALL)  # Python's extension has Foveal too
endif()

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(foveal_plugin_cases OBJECT ${sources})
target_link_libraries(foveal_plugin_cases PUBLIC foveal_plugins foveal_internal GTest::gtest_main)
target_compile_options(foveal_plugin_cases PUBLIC -O1)

add_library(foveal_stand_in SHARED tools/tensorrt_llm.cpp)
set_target_properties(foveal_stand_in PROPERTIES OUTPUT_NAME tensorrt_llm)
set_source_files_properties(gpt_session_test.cpp PROPERTIES
                            COMPILE_DEFINITIONS FOVEAL_STAND_IN="$<TARGET_FILE:foveal_stand_in>")

add_executable(foveal_plugin_tests drivers/logic.cpp)
target_link_libraries(foveal_plugin_tests PRIVATE foveal_plugin_cases)
add_dependencies(foveal_plugin_tests foveal_stand_in)
if(NOT FOVEAL_SANITIZE)
  target_link_libraries(foveal_plugin_tests PRIVATE foveal_emulator)
  target_include_directories(foveal_plugin_tests PRIVATE ../emulator/twins)
  target_compile_definitions(foveal_plugin_tests PRIVATE FOVEAL_HAS_EMULATOR)
endif()
add_test(NAME plugin_tests COMMAND foveal_plugin_tests --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

if(TARGET foveal_tensorrt)
  add_executable(foveal_plugin_host drivers/gpu.cpp drivers/library.cpp)
  target_link_libraries(foveal_plugin_host PRIVATE foveal_plugin_cases foveal_tensorrt_headers)
  target_compile_definitions(foveal_plugin_host PRIVATE FOVEAL_TENSORRT_LIBRARY="$<TARGET_FILE:foveal_tensorrt>")
  add_dependencies(foveal_plugin_host foveal_tensorrt)
  # GptSession counts what one copy of the logic does, and the host has two.
  add_test(NAME plugin_host COMMAND foveal_plugin_host --gtest_brief=1 --gtest_filter=-GptSession.*
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endif()
