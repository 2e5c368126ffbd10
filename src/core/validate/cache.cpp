// The cache, and the tokens that a call appends to it.
#include <limits>

#include "core/errors.h"
#include "core/validate/validator.h"

namespace foveal::core {
namespace {

constexpr std::int64_t kMaxPages = std::numeric_limits<int>::max();

bool have_same_strides(const Tensor& a, const Tensor& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] > 1 && b.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool is_view_of_first_channels(const Tensor& v, const Tensor& k) {
  return v.data == k.data && have_same_strides(v, k) && size_of(v, kChannelAxis) <= size_of(k, kChannelAxis);
}

bool is_latent(const KVCache& cache, const Tensors& tensors) {
  // With a table of its own, V is in other pages of the same pool.
  if (cache.v_page_table || !is_view_of_first_channels(cache.v, cache.k)) return false;
  if (cache.k.data != nullptr && !is_empty(cache.k)) return true;
  // With null or empty pools, the call's own k and v or else the head sizes decide.
  return tensors.k ? !tensors.v : size_of(cache.v, kChannelAxis) < size_of(cache.k, kChannelAxis);
}

void check_laid_out_like(const char* name, const Tensor& second, const char* first_name, const Tensor& first) {
  if (have_same_strides(second, first) || is_empty(second) || is_empty(first)) return;
  refuse(name, " has strides ", strides_of(second), "; it must have those of ", first_name, ", ", strides_of(first));
}

}  // namespace

void Validator::check_pools() {
  const KVCache& cache = *cache_;
  checks_.check("cache.k", cache.k, like_q() | kQuantizedCaches,
                {{"pages"}, {"page size"}, {"Hkv"}, stored_channels()});
  checks_.check("cache.v", cache.v, {cache.k.dtype},
                {{"pages", cache.k.shape[0]}, {"page size", cache.k.shape[1]}, {"Hkv", cache.k.shape[2]}, {"Dv"}});
  take_kv_sizes("cache.k", cache.k, "cache.v", cache.v);
  sizes_.latent = is_latent(cache, tensors_);
  check_count("cache.k", cache.k.shape[0], "pages", 0, kMaxPages);
  check_block_formats();
}

void Validator::check_cache() {
  check_pools();
  checks_.check("cache.lengths", cache_->lengths, kIndexTypes, {batch()});
  check_pages();
  check_second_pool();
  check_new_tokens();
  check_ring();
  check_beams();
}

void Validator::check_prefixes() const {
  if (!options_.prefixes) return;
  if (cache_ == nullptr || !cache_->page_table) refuse("prefixes is given without cache.page_table; leave it out");
  checks_.check("prefixes", options_.prefixes, kIndexTypes, {batch(), {"levels", kPrefixLevels}, {"fields", 2}});
}

void validate_prefix_search(const KVCache& cache, const Tensor& prefixes, Backend backend) {
  const Tensor& table = cache.page_table;
  if (!table) refuse("cache.page_table is missing; only the sequences of a paged cache can share a prefix");
  const TensorChecks checks("cache.page_table", table.device, backend, Purpose::kRun);
  checks.check("cache.page_table", table, kIndexTypes, {{"B"}, {"pages per sequence"}});
  const Axis batch{"B", table.shape[0]};
  check_count("cache.page_table", batch.size, "sequences", 0, kMaxCount);
  checks.check("cache.lengths", cache.lengths, kIndexTypes, {batch});
  if (cache.k.rank != 4) refuse("cache.k has rank ", cache.k.rank, "; it must be [pages, page size, Hkv, D]");
  check_count("cache.k", cache.k.shape[1], "tokens per page", 1, kMaxCount);
  check_count("cache.page_table", table.shape[1], "pages per sequence", 0, kMaxCount / cache.k.shape[1]);
  checks.check("prefixes", prefixes, kIndexTypes, {batch, {"levels", kPrefixLevels}, {"fields", 2}});
  check_writable("prefixes", prefixes);
  checks.check_apart(prefixes);
}

void Validator::check_pages() {
  const KVCache& cache = *cache_;
  const std::int64_t pages = cache.k.shape[0], page_size = cache.k.shape[1];
  check_companion("cache.v_page_table", cache.v_page_table, "cache.page_table", cache.page_table);
  if (!cache.page_table) {
    if (pages < sizes_.batch) {
      refuse("cache.k has shape ", shape_of(cache.k), "; with no page table it must have a page for each of the ",
             sizes_.batch, " sequences");
    }
    sizes_.kv_rows = page_size;
    return;
  }
  checks_.check("cache.page_table", cache.page_table, kIndexTypes, {batch(), {"pages per sequence"}});
  const std::int64_t width = cache.page_table.shape[1];
  check_count("cache.k", page_size, "tokens per page", 1, kMaxCount);
  check_count("cache.page_table", width, "pages per sequence", 0, kMaxCount / page_size);
  check_if_given("cache.v_page_table", cache.v_page_table, kIndexTypes, {batch(), {"pages per sequence", width}});
  sizes_.kv_rows = width * page_size;
}

void Validator::check_second_pool() const {
  const KVCache& cache = *cache_;
  if (!cache.second_k && !cache.second_v) return;
  const Axis page_size{"page size", cache.k.shape[1]};
  checks_.check("cache.second_k", cache.second_k, {cache.k.dtype}, {{"pages"}, page_size, kv_heads(), dim()});
  const Axis pages{"pages", cache.second_k.shape[0]};
  checks_.check("cache.second_v", cache.second_v, {cache.k.dtype}, {pages, page_size, kv_heads(), v_dim()});
  check_count("cache.second_k", pages.size, "pages", 0, kMaxPages);
  check_companion("cache.second_k", cache.second_k, "cache.page_table", cache.page_table);
  check_laid_out_like("cache.second_k", cache.second_k, "cache.k", cache.k);
  check_laid_out_like("cache.second_v", cache.second_v, "cache.v", cache.v);
  if (sizes_.latent && !is_empty(cache.second_k) && !is_view_of_first_channels(cache.second_v, cache.second_k)) {
    refuse("cache.second_v has memory of its own; as cache.v is a view of cache.k, it must be one of cache.second_k");
  }
}

void Validator::check_new_tokens() {
  const Tensor &k = tensors_.k, &v = tensors_.v;
  const Sequences& sequences = options_.sequences;
  check_companion("kv_offsets", sequences.kv_offsets, "k", k);
  check_companion("kv_lengths", sequences.kv_lengths, "k", k);
  if (!k && !v) return;

  const bool shares_offsets = packed_ && !sequences.kv_offsets;
  const char* tokens = packed_ ? "Tk" : "Sk";
  check_batched("k", k, like_q(), {batch(), shares_offsets ? rows() : Axis{tokens}, kv_heads(), dim()});
  sizes_.new_rows = size_of(k, kTokenAxis);
  sizes_.own_new_len = sequences.kv_offsets || sequences.kv_lengths || sizes_.new_rows != sizes_.q_rows;
  // In cross attention the keys are not the queries' own, even if k happens to have as many rows as q.
  const bool may_be_cross = options_.mask.causal == Causal::kNone && !options_.mask.tree.words;
  if (sequences.q_lengths && !sequences.kv_lengths && (may_be_cross || sizes_.own_new_len)) {
    refuse("q_lengths is given without kv_lengths, but ",
           may_be_cross ? "the call is not causal" : "k has other rows than q",
           "; pass kv_lengths too, to say how many rows of k to append");
  }
  check_count("k", sizes_.new_rows, "tokens", 0, kMaxCount);
  if (is_empty(tensors_.q) && !is_empty(k) && sizes_.batch > 0) {
    refuse("q has shape ", shape_of(tensors_.q), "; a call that appends must give q a row, which need not be a token");
  }
  check_new_values(packed_, {tokens, sizes_.new_rows});
}

void Validator::check_new_values(bool packed, Axis tokens) const {
  const KVCache& cache = *cache_;
  if (!sizes_.latent) {
    checks_.check_batched(packed, "v", tensors_.v, like_q(), {batch(), tokens, kv_heads(), v_dim()});
  } else if (tensors_.v) {
    refuse("v is given, but cache.v is a view of cache.k; leave v out, since a latent cache takes it from k");
  }
  check_writable("cache.k", cache.k);
  check_writable("cache.v", cache.v);
  check_writable("cache.second_k", cache.second_k);
  check_writable("cache.second_v", cache.second_v);
}

Sizes Validator::run_for_write(const Tensor& slots) {
  const KVCache& cache = *cache_;
  const Tensor& k = tensors_.k;
  if (cache.v_page_table || cache.second_k || cache.second_v) {
    refuse(cache.v_page_table ? "cache.v_page_table" : "a second pool",
           " is given, but a slot names one page of cache.k and cache.v; write through a cache without it");
  }
  checks_.check("k", k, kFloats, {{"T"}, {"Hkv"}, {"D"}});
  check_extents("k", k);
  sizes_.batch = 1;
  sizes_.q_rows = sizes_.kv_rows = sizes_.new_rows = k.shape[0];
  sizes_.heads = k.shape[1];
  sizes_.dim = k.shape[2];
  if (cache.k.rank == 4 && cache.k.shape[2] != sizes_.heads) {
    refuse("k has ", sizes_.heads, " heads; it must have the ", cache.k.shape[2], " of cache.k");
  }
  check_pools();
  check_count("cache.k", cache.k.shape[1], "tokens per page", 1, kMaxCount);
  check_new_values(/*packed=*/true, {"T", k.shape[0]});
  checks_.check("slots", slots, {DType::kInt32, DType::kInt64}, {{"T", k.shape[0]}});
  check_scales();
  check_pool_overlaps();
  return sizes_;
}

void Validator::check_ring() {
  if (!cache_->ring) return;
  const std::int64_t sinks = options_.mask.sink_tokens, capacity = sizes_.kv_rows;
  const std::int64_t start = cache_->ring->start.value_or(sinks);
  if (start < sinks || start >= capacity) {
    refuse("cache.ring starts at slot ", start, "; it must start after the ", sinks, " sink tokens, and below ",
           capacity, ", the capacity of the cache");
  }
  sizes_.ring_start = start;
  sizes_.ring_size = cache_->ring->size.value_or(capacity - start);
  check_range("cache.ring.size", sizes_.ring_size, 1, capacity - start);
}

void Validator::check_beams() const {
  const auto& [indirection, prompt_lengths] = cache_->beams;
  check_companion("cache.beams.prompt_lengths", prompt_lengths, "cache.beams.indirection", indirection);
  if (!indirection) return;
  checks_.check("cache.beams.indirection", indirection, kIndexTypes, {{"B / width"}, {"width"}, {"slots"}});
  const std::int64_t requests = indirection.shape[0], width = indirection.shape[1];
  if (width < 1 || sizes_.batch % width != 0 || requests != sizes_.batch / width) {
    refuse("cache.beams.indirection has shape ", shape_of(indirection), "; its first two sizes must multiply to ",
           sizes_.batch, ", the sequences");
  }
  if (indirection.shape[2] < sizes_.ring_start + sizes_.ring_size) {
    refuse("cache.beams.indirection has ", indirection.shape[2], " slots; it must have at least ",
           sizes_.ring_start + sizes_.ring_size, ", to the end of the ring");
  }
}

void Validator::check_pool_overlaps() const {
  const Tensor *k = &cache_->k, *v = &cache_->v, *second_k = &cache_->second_k, *second_v = &cache_->second_v;
  const Tensor *k_blocks = &cache_->k_block_scales, *v_blocks = &cache_->v_block_scales;
  for (const Tensor* pool : {k, v, second_k, second_v, k_blocks, v_blocks}) {
    if (*pool && pool->shape[0] == kMaxPages) checks_.exempt(*pool);  // 2^31 - 1 pages mean an unknown size
  }
  if (!tensors_.k) return;
  const bool one_memory = sizes_.latent || cache_->v_page_table;
  const auto check = [&](const Tensor* pool, const Tensor* twin) {
    if (!*pool) return;
    one_memory ? checks_.check_apart(*pool, {k, v, second_k, second_v}) : checks_.check_apart(*pool, {twin});
  };
  check(v, second_v);
  check(k, second_k);
  check(second_v, v);
  check(second_k, k);
  if (*k_blocks) checks_.check_apart(*k_blocks, {cache_->v_page_table ? v_blocks : k_blocks});
  if (*v_blocks) checks_.check_apart(*v_blocks, {cache_->v_page_table ? k_blocks : v_blocks});
}

}  // namespace foveal::core
