#include "core/validate.h"

#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include "core/errors.h"

namespace foveal::core {
namespace {

// TensorChecks lets float64 pass only for the reference backend.
constexpr DTypes kFloats{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr DTypes kWideFloats{DType::kFloat32, DType::kFloat64};
constexpr DTypes kMaskTypes{DType::kBool, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr DTypes kIndexTypes{DType::kInt32};

void check_not_negative(const char* name, std::optional<std::int64_t> value) {
  if (value && *value < 0) refuse(name, " is ", *value, "; it must be at least 0, or absent for no bound");
}

// Checks a shape whose first axis is the batch, which a packed tensor lacks.
void check_batched(const TensorChecks& checks, bool packed, const char* name, const Tensor& tensor, DTypes dtypes,
                   std::initializer_list<Axis> shape) {
  checks.check(name, tensor, dtypes, std::span(shape.begin() + (packed ? 1 : 0), shape.end()));
}

// The limits on q, or on a merge's result.
void check_extents(const char* name, const Tensor& tensor) {
  check_count(name, size_of(tensor, -4), "sequences", 0, kMaxCount);
  check_count(name, size_of(tensor, kTokenAxis), "tokens", 0, kMaxCount);
  check_count(name, size_of(tensor, kHeadAxis), "heads", 0, kMaxCount);
  check_count(name, size_of(tensor, kChannelAxis), "channels per head", 1, kMaxHeadSize);
}

// Each step may rely on the sizes that those before it have found.
class Validator {
 public:
  Validator(const Call& call, Backend backend, Purpose purpose)
      : tensors_(call.tensors),
        cache_(call.cache),
        options_(call.options),
        checks_("q", call.tensors.q.device, backend, purpose),
        packed_(call.options.sequences.q_offsets) {}

  Sizes run() {
    check_queries();
    if (cache_ != nullptr) {
      check_cache();
      check_new_tokens();
    } else {
      check_keys();
    }
    check_outputs();
    check_bounds();
    check_mask();
    check_score();
    check_rope();
    return sizes_;
  }

 private:
  Axis batch() const { return {"B", sizes_.batch}; }
  Axis rows() const { return {packed_ ? "T" : "S", sizes_.q_rows}; }
  Axis heads() const { return {"H", sizes_.heads}; }
  Axis kv_heads() const { return {"Hkv", sizes_.kv_heads}; }
  Axis dim() const { return {"D", sizes_.dim}; }
  Axis v_dim() const { return {"Dv", sizes_.v_dim}; }
  DTypes like_q() const { return {tensors_.q.dtype}; }

  bool q_lengths_vary() const { return packed_ || options_.sequences.q_lengths; }
  bool kv_lengths_vary() const { return packed_ || cache_ != nullptr; }

  void check_queries() {
    const Tensor& q = tensors_.q;
    const Sequences& sequences = options_.sequences;
    if (!packed_ && q.rank == 3) {
      refuse("q has shape ", shape_of(q), "; it must be [B, S, H, D], or else packed as [T, H, D] with q_offsets");
    }
    check_batched(checks_, packed_, "q", q, kFloats, {{"B"}, {packed_ ? "T" : "S"}, {"H"}, {"D"}});
    check_extents("q", q);
    sizes_.batch = q.shape[0];
    sizes_.q_rows = size_of(q, kTokenAxis);
    sizes_.heads = size_of(q, kHeadAxis);
    sizes_.dim = size_of(q, kChannelAxis);

    if (packed_) {
      checks_.check("q_offsets", sequences.q_offsets, kIndexTypes, {{"B + 1"}});
      check_count("q_offsets", sequences.q_offsets.shape[0], "entries", 1, kMaxCount);
      sizes_.batch = sequences.q_offsets.shape[0] - 1;
    }
    if (sequences.q_lengths) {
      if (packed_) refuse("q_lengths is given with q_offsets, which already holds the lengths; pass only one of them");
      checks_.check("q_lengths", sequences.q_lengths, kIndexTypes, {batch()});
    }
  }

  void take_kv_sizes(const char* k_name, const Tensor& k, const char* v_name, const Tensor& v) {
    sizes_.kv_heads = size_of(k, kHeadAxis);
    sizes_.v_dim = size_of(v, kChannelAxis);
    const bool grouped = sizes_.kv_heads > 0 && sizes_.heads > 0 && sizes_.heads % sizes_.kv_heads == 0;
    if (!grouped && sizes_.heads != sizes_.kv_heads) {
      refuse("q has ", sizes_.heads, " heads and ", k_name, " has ", sizes_.kv_heads,
             "; q's heads must be a positive multiple of ", k_name, "'s");
    }
    check_count(k_name, size_of(k, kTokenAxis), "tokens", 0, kMaxCount);
    check_count(v_name, sizes_.v_dim, "channels per head", 1, kMaxHeadSize);
  }

  void check_keys() {
    const Tensor &k = tensors_.k, &v = tensors_.v;
    const char* tokens = packed_ ? "Tk" : "Sk";
    check_batched(checks_, packed_, "k", k, like_q(), {batch(), {tokens}, {"Hkv"}, dim()});
    sizes_.kv_rows = size_of(k, kTokenAxis);
    check_batched(checks_, packed_, "v", v, like_q(),
                  {batch(), {tokens, sizes_.kv_rows}, {"Hkv", size_of(k, kHeadAxis)}, {"Dv"}});
    take_kv_sizes("k", k, "v", v);

    if (const Tensor& offsets = options_.sequences.kv_offsets) {
      if (!packed_) refuse("kv_offsets is given without q_offsets; pack q, k and v alike, and pass both");
      checks_.check("kv_offsets", offsets, kIndexTypes, {{"B + 1", sizes_.batch + 1}});
    }
  }

  void check_cache() {
    const KVCache& cache = *cache_;
    if (options_.sequences.kv_offsets) {
      refuse("kv_offsets is given with a cache; leave it out, since new keys follow q_offsets");
    }
    checks_.check("cache.k", cache.k, like_q(), {{"pages"}, {"page size"}, {"Hkv"}, dim()});
    const std::int64_t pages = cache.k.shape[0], page_size = cache.k.shape[1];
    checks_.check("cache.v", cache.v, like_q(),
                  {{"pages", pages}, {"page size", page_size}, {"Hkv", cache.k.shape[2]}, {"Dv"}});
    take_kv_sizes("cache.k", cache.k, "cache.v", cache.v);
    check_count("cache.k", pages, "pages", 0, std::numeric_limits<int>::max());
    checks_.check("cache.lengths", cache.lengths, kIndexTypes, {batch()});
    if (cache.left_padding) checks_.check("cache.left_padding", cache.left_padding, kIndexTypes, {batch()});

    if (cache.page_table) {
      checks_.check("cache.page_table", cache.page_table, kIndexTypes, {batch(), {"pages per sequence"}});
      check_count("cache.k", page_size, "tokens per page", 1, kMaxCount);
      check_count("cache.page_table", cache.page_table.shape[1], "pages per sequence", 0, kMaxCount / page_size);
      sizes_.kv_rows = cache.page_table.shape[1] * page_size;
    } else {
      if (pages < sizes_.batch) {
        refuse("cache.k has shape ", shape_of(cache.k), "; with no page table it must have a page for each of the ",
               sizes_.batch, " sequences");
      }
      sizes_.kv_rows = page_size;
    }
  }

  void check_new_tokens() const {
    if (!tensors_.k && !tensors_.v) return;
    check_batched(checks_, packed_, "k", tensors_.k, like_q(), {batch(), rows(), kv_heads(), dim()});
    check_batched(checks_, packed_, "v", tensors_.v, like_q(), {batch(), rows(), kv_heads(), v_dim()});
    check_writable("cache.k", cache_->k);
    check_writable("cache.v", cache_->v);
  }

  void check_outputs() const {
    const Tensor &out = tensors_.out, &lse = tensors_.lse;
    check_batched(checks_, packed_, "out", out, {tensors_.q.dtype, DType::kFloat64},
                  {batch(), rows(), heads(), v_dim()});
    check_writable("out", out);
    check_distinct("out", out, "q", tensors_.q);
    check_distinct("out", out, "k", tensors_.k);
    check_distinct("out", out, "v", tensors_.v);
    if (!lse) return;
    check_batched(checks_, packed_, "lse", lse, kWideFloats, {batch(), heads(), rows()});
    check_writable("lse", lse);
    check_distinct("lse", lse, "out", out);
  }

  void check_bounds() const {
    const auto check = [](const char* name, std::optional<std::int64_t> bound, bool lengths_vary, std::int64_t rows) {
      check_not_negative(name, bound);
      if (bound && !lengths_vary && *bound < rows) {
        refuse(name, " is ", *bound, "; it must be at least ", rows, ", the length of every sequence");
      }
    };
    check("max_q_len", options_.sequences.max_q_len, q_lengths_vary(), sizes_.q_rows);
    check("max_kv_len", options_.sequences.max_kv_len, kv_lengths_vary(), sizes_.kv_rows);
  }

  void check_mask() const {
    const Mask& mask = options_.mask;
    check_not_negative("window.left", mask.window.left);
    check_not_negative("window.right", mask.window.right);
    if (!mask.dense) return;
    const std::array shape{batch(), heads(), Axis{"Sq", q_lengths_vary() ? Axis::kAnySize : sizes_.q_rows},
                           Axis{"Sk", kv_lengths_vary() ? Axis::kAnySize : sizes_.kv_rows}};
    checks_.check_broadcast("mask", mask.dense, kMaskTypes, shape);
  }

  // Kernels hold the scale, the cap and their quotient in float32.
  void check_score() const {
    constexpr double kLargest = std::numeric_limits<float>::max(), kSmallest = std::numeric_limits<float>::min();
    const Score& score = options_.score;
    const double scale = std::abs(score.scale.value_or(1));
    if (!(scale <= kLargest)) refuse("scale is ", *score.scale, "; it must be finite in float32");
    if (score.softcap != 0) {
      const double least = max(kSmallest, 2 * scale / kLargest);
      if (!(least <= score.softcap && score.softcap <= kLargest)) {
        refuse("softcap is ", score.softcap, "; it must be 0 for none, or positive: from ", least, " to ", kLargest);
      }
    }
    if (score.sinks) checks_.check("sinks", score.sinks, kWideFloats, {heads()});
  }

  void check_rope() const {
    const Tensor& table = options_.rope.table;
    if (!table) return;
    if (cache_ == nullptr)
      refuse("rope is given to attention; only cached_attention takes it, so rotate q and k first");
    checks_.check("rope.table", table, kWideFloats, {{"positions"}, {"R / 2"}, {"(cos, sin)", 2}});
    const std::int64_t positions = table.shape[0], pairs = table.shape[1];
    check_count("rope.table", positions, "positions", 1, kMaxCount);
    if (pairs < 1 || pairs > sizes_.dim / 2) {
      refuse("rope.table has shape ", shape_of(table), "; it must rotate at least one pair, and at most the ",
             sizes_.dim, " channels of a head");
    }
    if (table.strides[2] != 1 || (pairs > 1 && table.strides[1] != 2) ||
        (positions > 1 && table.strides[0] != 2 * pairs)) {
      refuse("rope.table has shape ", shape_of(table), " and strides ", strides_of(table), "; it must be contiguous");
    }
  }

  const Tensors& tensors_;
  const KVCache* cache_;
  const Options& options_;
  TensorChecks checks_;
  bool packed_;
  Sizes sizes_{};
};

}  // namespace

Sizes validate(const Call& call, Backend backend, Purpose purpose) { return Validator(call, backend, purpose).run(); }

void validate_merge(std::span<const Partial> parts, const Partial& result, Backend backend) {
  check_count("parts", std::int64_t(parts.size()), "entries", 1, kMaxPartials);
  const TensorChecks checks("the result", result.out.device, backend, Purpose::kRun);
  const bool packed = result.out.rank == 3;
  const char* tokens = packed ? "T" : "S";
  check_batched(checks, packed, "result.out", result.out, kFloats, {{"B"}, {tokens}, {"H"}, {"Dv"}});
  check_extents("result.out", result.out);
  check_writable("result.out", result.out);

  const Axis batch{"B", size_of(result.out, -4)}, rows{tokens, size_of(result.out, kTokenAxis)};
  const Axis heads{"H", size_of(result.out, kHeadAxis)}, v_dim{"Dv", size_of(result.out, kChannelAxis)};
  if (result.lse) {
    check_batched(checks, packed, "result.lse", result.lse, kWideFloats, {batch, heads, rows});
    check_writable("result.lse", result.lse);
    check_distinct("result.lse", result.lse, "result.out", result.out);
  }
  for (std::size_t i = 0; i < parts.size(); ++i) {
    // Numbering a part only once it has failed keeps text off the path that succeeds.
    try {
      check_batched(checks, packed, "out", parts[i].out, kFloats, {batch, rows, heads, v_dim});
      check_batched(checks, packed, "lse", parts[i].lse, kWideFloats, {batch, heads, rows});
      check_distinct("result.out", result.out, "out", parts[i].out);
      check_distinct("result.lse", result.lse, "lse", parts[i].lse);
    } catch (const TypeError& error) {
      refuse<TypeError>("parts[", i, "]: ", error.what());
    } catch (const std::invalid_argument& error) {
      refuse("parts[", i, "]: ", error.what());
    }
  }
}

}  // namespace foveal::core
