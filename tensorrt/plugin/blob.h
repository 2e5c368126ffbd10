// How a layer is stored in an engine. Format 1, in little-endian words of 32 bits:
//
//   "FOVL", 1, the plugin's name, the count of fields
//   for each field: its name, its FieldType (int32 or float32), the count of its numbers, the numbers
//
// A name is its length and then its letters. Fields go by name, so a table may gain optional rows within a format.
#pragma once

#include <string>
#include <string_view>

#include "plugin/spec.h"

namespace foveal::trt {

std::string write_blob(const PluginSpec& spec, const Values& values);

// The fields point into the blob, and are as little checked as a caller's.
std::vector<GivenField> read_blob(const PluginSpec& spec, std::string_view blob);

}  // namespace foveal::trt
