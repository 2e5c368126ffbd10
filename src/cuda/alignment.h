// Which vector accesses a problem's tensors allow.
#pragma once

#include "rules/problem.h"

namespace foveal::cuda {

// Whether `channels` elements of every row can be moved 16 bytes at a time. An absent view can.
bool has_aligned_rows(const rules::View& view, int channels, rules::Element element);

// Whether the bytes of every row of an 8-bit or 4-bit tensor can be moved `bytes` at a time.
bool has_aligned_bytes(const rules::View& view, int bytes);

// Whether the second pool, if there is one, starts at a multiple of `bytes`. Its strides are the first's.
bool has_aligned_second_pool(const rules::Problem& problem, int bytes = 16);

// Whether the rows of Problem::k and v, in either pool, can be moved 16 bytes at a time.
bool has_aligned_keys_and_values(const rules::Problem& problem);

// Whether 8 channels of the output, or 4 of float32, can be stored at once.
bool has_aligned_output(const rules::Problem& problem);

}  // namespace foveal::cuda
