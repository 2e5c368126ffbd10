// Reads machine code, as nvdisasm lists it.
#pragma once

#include <string>
#include <vector>

namespace foveal::compile_check {

// The loads and stores of local memory that lie in a main loop: an innermost loop of those that both multiply matrices
// and exponentiate. In a kernel that has no such loop, all of them.
std::vector<std::string> spills_in_main_loops(const std::string& listing);

}  // namespace foveal::compile_check
