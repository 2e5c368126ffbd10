// What only a C caller can get wrong: handles, names and kinds.
#pragma once

#include "../random_data.h"

namespace foveal::test {

// Makes random calls of the C API. Throws std::logic_error if a status is not the one that docs/c.md gives.
void misuse_c_api(Data& random);

}  // namespace foveal::test
