// q, k, v and the results, and the order of all steps.
#include "core/validate.h"

#include "core/errors.h"
#include "core/validate/validator.h"

namespace foveal::core {
namespace {

// Rank 0 means "not given". A tensor that has memory all the same is a scalar, or a view whose rank was forgotten, and
// to drop such a mask or scale would give a wrong result in silence.
void check_has_rank(const char* name, const Tensor& tensor) {
  if (tensor.rank == 0 && tensor.data != nullptr) {
    refuse(name, " has data and rank 0; set its rank (a scalar has shape [1]), or leave it out with null data");
  }
}

}  // namespace

Sizes validate(const Call& call, Backend backend, Purpose purpose) { return Validator(call, backend, purpose).run(); }

Sizes validate_write(const Tensor& k, const Tensor& v, const KVCache& cache, const Tensor& slots, Backend backend) {
  const Tensors tensors{.q = k, .k = k, .v = v};
  const Options none{};
  const Call call{tensors, &cache, none};
  for (const auto [option, tensor] : GivenTensors(call)) {
    if (tensor != &tensors.q) check_has_rank(option->name.data(), *tensor);
  }
  return Validator(call, backend, Purpose::kRun, "k").run_for_write(slots);
}

Sizes Validator::run() {
  const GivenTensors given(call_);
  for (const auto [option, tensor] : given) check_has_rank(option->name.data(), *tensor);
  check_queries();
  check_quantized_inputs();
  check_key_sequences();
  check_range("sink_tokens", options_.mask.sink_tokens, 0, kMaxCount);
  if (cache_ != nullptr) {
    check_cache();
  } else {
    check_keys();
  }
  check_outputs();
  for (const auto [option, tensor] : given) {
    if (option->shape[0] != Dim::kNone) check_shape(*option, *tensor);
  }
  check_prefixes();
  check_mask();
  check_sol();
  check_bounds();
  check_score();
  check_inputs();
  check_rope();
  check_scales();
  check_overlaps();
  return sizes_;
}

void Validator::check_queries() {
  const Tensor& q = tensors_.q;
  const Sequences& sequences = options_.sequences;
  if (!packed_ && q.rank == 3) {
    refuse("q has shape ", shape_of(q), "; it must be [B, S, H, D], or else packed as [T, H, D] with q_offsets");
  }
  check_batched("q", q, kFloats | kQuantizedInputs, {{"B"}, {packed_ ? "T" : "S"}, {"H"}, {"D"}});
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
  if (sequences.q_lengths && packed_) {
    refuse("q_lengths is given with q_offsets, which already holds the lengths; pass only one of them");
  }
}

void Validator::check_key_sequences() const {
  const Sequences& sequences = options_.sequences;
  if (sequences.kv_offsets && !packed_) {
    refuse("kv_offsets is given without q_offsets; pack q, k and v alike, and pass both");
  }
  if (sequences.kv_lengths && packed_) refuse("kv_lengths is given with q_offsets; a packed call takes kv_offsets");
}

void Validator::check_keys() {
  const Tensor &k = tensors_.k, &v = tensors_.v;
  const char* tokens = packed_ ? "Tk" : "Sk";
  check_batched("k", k, like_q(), {batch(), {tokens}, {"Hkv"}, dim()});
  sizes_.kv_rows = size_of(k, kTokenAxis);
  check_batched("v", v, like_q(), {batch(), {tokens, sizes_.kv_rows}, {"Hkv", size_of(k, kHeadAxis)}, {"Dv"}});
  take_kv_sizes("k", k, "v", v);
}

void Validator::take_kv_sizes(const char* k_name, const Tensor& k, const char* v_name, const Tensor& v) {
  sizes_.kv_heads = size_of(k, kHeadAxis);
  sizes_.v_dim = min(size_of(v, kChannelAxis), INT64_MAX / 2) * (v.dtype == DType::kFloat4E2M1x2 ? 2 : 1);
  const bool grouped = sizes_.kv_heads > 0 && sizes_.heads > 0 && sizes_.heads % sizes_.kv_heads == 0;
  if (!grouped && sizes_.heads != sizes_.kv_heads) {
    refuse("q has ", sizes_.heads, " heads and ", k_name, " has ", sizes_.kv_heads,
           "; q's heads must be a positive multiple of ", k_name, "'s");
  }
  check_count(k_name, size_of(k, kTokenAxis), "tokens", 0, kMaxCount);
  check_count(v_name, sizes_.v_dim, "channels per head", 1, kMaxHeadSize);
}

void Validator::check_outputs() const {
  const Tensor &out = tensors_.out, &lse = tensors_.lse;
  check_out_layout();
  check_block_scales();
  check_writable("out", out);
  if (options_.gate)
    check_batched("gate", options_.gate, kFloats, {batch(), rows(), heads(), {"Dv", sizes_.v_dim, /*or_one=*/true}});
  if (!lse) return;
  check_batched("lse", lse, kWideFloats, {batch(), heads(), rows()});
  check_writable("lse", lse);
}

Axis Validator::axis_of(Dim axis) const {
  const std::array in_order_of_dim{batch(), batch_or_one(), Axis{"B + 1", sizes_.batch + 1},
                                   rows(),  heads(),        kv_heads(),
                                   dim(),   v_dim(),        Axis{"positions"}};
  return in_order_of_dim.at(int(axis) - int(Dim::kBatch));
}

void Validator::check_shape(const Option& option, const Tensor& tensor) const {
  std::array<Axis, Tensor::kMaxRank> shape{};
  std::size_t rank = 0;
  for (const Dim axis : std::span(option.shape).subspan(packed_ && option.shape[1] == Dim::kTokens ? 1 : 0)) {
    if (axis != Dim::kNone) shape[rank++] = axis_of(axis);
  }
  const Contents contents = option.contents;
  const DTypes dtypes = contents == Contents::kLikeQ     ? like_q()
                        : contents == Contents::kIndices ? kIndexTypes
                                                         : kWideFloats;
  checks_.check(option.name.data(), tensor, dtypes, std::span(shape).first(rank));
}

// Last, since it compares the tensors that the other steps have checked.
void Validator::check_overlaps() const {
  if (cache_ != nullptr) check_pool_overlaps();
  checks_.check_apart(tensors_.out);
  if (tensors_.lse) checks_.check_apart(tensors_.lse);
  if (const Tensor& scales = options_.quantization.out_block_scales) checks_.check_apart(scales);
}

// Lengths that vary are held to the same limits when they are read.
void Validator::check_bounds() const {
  const auto check_bound = [](const char* name, std::optional<std::int64_t> bound, bool vary, std::int64_t rows) {
    check_optional_bound(name, bound);
    if (bound && !vary && *bound < rows) {
      refuse(name, " is ", *bound, "; it must be at least ", rows, ", the length of every sequence");
    }
  };
  check_bound("max_q_len", options_.sequences.max_q_len, q_lengths_vary(), sizes_.q_rows);
  check_bound("max_kv_len", options_.sequences.max_kv_len, kv_lengths_vary(), sizes_.kv_rows);

  const auto check_limit = [](Limit limit, std::int64_t rows, const char* unit) {
    if (limit.tokens >= rows) return;
    refuse(limit.source, " allows ", limit.tokens, " ", unit, "; it must allow ", rows,
           ", the length of every sequence");
  };
  if (sizes_.batch == 0) return;
  if (!q_lengths_vary()) check_limit(query_limit(call_, sizes_), sizes_.q_rows, "queries");
  if (!kv_lengths_vary()) check_limit(key_limit(call_, sizes_), sizes_.kv_rows, "keys");
}

void validate_merge(std::span<const Partial> parts, const Partial& result, Backend backend) {
  check_count("parts", std::int64_t(parts.size()), "entries", 1, kMaxPartials);
  const TensorChecks checks("the result", result.out.device, backend, Purpose::kRun);
  const bool packed = result.out.rank == 3;
  const char* tokens = packed ? "T" : "S";
  checks.check_batched(packed, "result.out", result.out, kFloats, {{"B"}, {tokens}, {"H"}, {"Dv"}});
  check_extents("result.out", result.out);
  check_writable("result.out", result.out);

  const Axis batch{"B", size_of(result.out, -4)}, rows{tokens, size_of(result.out, kTokenAxis)};
  const Axis heads{"H", size_of(result.out, kHeadAxis)}, v_dim{"Dv", size_of(result.out, kChannelAxis)};
  check_has_rank("result.lse", result.lse);
  if (result.lse) {
    checks.check_batched(packed, "result.lse", result.lse, kWideFloats, {batch, heads, rows});
    check_writable("result.lse", result.lse);
  }
  for (std::size_t i = 0; i < parts.size(); ++i) {
    // The part's number is added to the message afterwards, so that a valid call builds no string.
    try {
      checks.check_batched(packed, "out", parts[i].out, kFloats, {batch, rows, heads, v_dim});
      checks.check_batched(packed, "lse", parts[i].lse, kWideFloats, {batch, heads, rows});
    } catch (const TypeError& error) {
      refuse<TypeError>("parts[", i, "]: ", error.what());
    } catch (const std::invalid_argument& error) {
      refuse("parts[", i, "]: ", error.what());
    }
  }
  checks.check_apart(result.out);
  checks.check_apart(result.lse);
}

}  // namespace foveal::core
