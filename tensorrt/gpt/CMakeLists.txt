# The steps are compiled for a GPU at run time, so the library carries them as a string.
file(READ steps.h text)
file(CONFIGURE OUTPUT gpt_steps.inc CONTENT "R\"embedded(@text@)embedded\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS steps.h)
target_include_directories(foveal_plugins PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
