// Foveal's functions by way of the C API. A refusal becomes std::invalid_argument again, and any other failure
// std::runtime_error.
#pragma once

#include "core/schema.h"
#include "foveal/tables.h"

namespace foveal::test::through_c {

void attend(const core::Arguments& call, const Context& context);
void write_cache(const core::Arguments& call, const Tensor& slots, const Context& context);
void merge(std::span<const Partial> parts, const Partial& result, const Context& context);

std::size_t workspace_bytes(const core::Arguments& call, const Context& context);
std::size_t workspace_bound(const core::Arguments& call, const Context& context);
std::string explain(const core::Arguments& call, const Context& context);

void fill_rope_table(const Tensor& table, RopeFrequencies frequencies);
void fill_alibi_slopes(const Tensor& slopes, const HeadShard& shard);
void fill_logn_table(const Tensor& table, std::int64_t trained_length);

}  // namespace foveal::test::through_c
