// AttentionPlugin, by the contract of TensorRT Edge-LLM 0.4.0: fused QKV, NeoX RoPE and a linear cache.
#include <algorithm>
#include <array>

#include "plugin/errors.h"
#include "plugin/spec.h"

namespace foveal::trt {
namespace {

struct Settings {
  int heads = 0, kv_heads = 0, dim = 0;
  bool tree = false, delta = false;
};

enum class Mode { kPrefill, kChunk, kDecode, kTree };

std::int64_t words_for(std::int64_t tokens) { return ceil_div<std::int64_t>(tokens, 32); }

// One enqueue, whose shapes have been checked.
class Step {
 public:
  Step(const Settings& settings, const Buffers& buffers, Mode mode, Launcher& launcher)
      : s_(settings), buffers_(buffers), mode_(mode), launcher_(launcher) {
    const std::int64_t width = buffers.input("qkv").shape[2];
    const auto heads = [&](int first, int count) {
      return buffers.input("qkv").view({batch_, tokens_, count, s_.dim}, {tokens_ * width, width, s_.dim, 1},
                                       std::int64_t{first} * s_.dim);
    };
    tensors_ = {heads(0, s_.heads), heads(s_.heads, s_.kv_heads), heads(s_.heads + s_.kv_heads, s_.kv_heads),
                buffers.output("out").view()};
    options_.rope.table = interleaved_table();
    if (counts_new_tokens()) options_.sequences.q_lengths = lengths_;
    if (mode == Mode::kPrefill) options_.sequences.max_kv_len = tokens_;
    if (mode == Mode::kTree) {
      options_.rope.positions = buffers.input("positions").view();
      options_.mask.tree.words = slice(buffers.input("tree_mask").view(), 2, 0, words_for(tokens_));
    }
  }

  void update_cache() {
    const Buffer& updated = buffers_.output("present");
    launcher_.copy_unless_same(updated, buffers_.input("cache"));
    KVCache cache = cache_in(updated, mode_ == Mode::kChunk ? first_slots() : lengths_);
    cache.lengths_include_new = mode_ != Mode::kChunk;
    launcher_.attend(tensors_, &cache, options_);
  }

  // The input cache may not be written, and is too large to copy. So the new tokens attend to each other in a cache of
  // their own, which is the output, and then to the old ones.
  void write_delta() {
    const Buffer& delta = buffers_.output("present");
    KVCache own = cache_in(delta, lengths_);
    if (counts_new_tokens()) {
      own.lengths_include_new = true;
      launcher_.zero(delta.view({delta.elements()}));  // for the padding, which the caller merges too
    } else {
      own.lengths = launcher_.scratch(DType::kInt32, {batch_});
      launcher_.zero(own.lengths);
    }
    if (mode_ == Mode::kPrefill) return launcher_.attend(tensors_, &own, options_);

    const Tensor first = first_slots();
    if (mode_ != Mode::kTree) {
      options_.rope.positions = launcher_.scratch(DType::kInt32, {batch_, tokens_});
      launcher_.copy(options_.rope.positions, for_each_token(first), 0, /*step=*/1);
    }
    const std::array parts{new_partial(), new_partial()};
    launcher_.attend({tensors_.q, tensors_.k, tensors_.v, parts[0].out, parts[0].lse}, &own, options_);
    options_.mask = {.causal = Causal::kNone};
    const KVCache past = cache_in(buffers_.input("cache"), first);
    launcher_.attend({.q = tensors_.q, .out = parts[1].out, .lse = parts[1].lse}, &past, options_);
    launcher_.merge(parts, {.out = tensors_.out});
  }

 private:
  bool counts_new_tokens() const { return mode_ == Mode::kPrefill || mode_ == Mode::kChunk; }

  Tensor first_slots() {
    if (mode_ == Mode::kChunk) return buffers_.input("start_index").view();
    const Tensor first = launcher_.scratch(DType::kInt32, {batch_});
    launcher_.copy(first, lengths_, -int(tokens_));
    return first;
  }

  Tensor for_each_token(Tensor per_sequence) const {
    per_sequence.rank = 2;
    per_sequence.shape[1] = tokens_;
    per_sequence.strides[1] = 0;
    return per_sequence;
  }

  // Foveal keeps each cosine beside its sine. Only the rows of this step's tokens are put in that order.
  Tensor interleaved_table() {
    const Buffer& rope = buffers_.input("rope");
    const std::int64_t tables = rope.shape[0], rows = rope.shape[1], pairs = rope.shape[2] / 2;
    const Tensor given = rope.view({tables, rows, pairs, 2}, {rows * 2 * pairs, 2 * pairs, 1, pairs});
    const Tensor table = launcher_.scratch(DType::kFloat32, {tables, rows, pairs, 2});
    if (mode_ == Mode::kPrefill) {
      const std::int64_t used = std::min(tokens_, rows);
      launcher_.copy(slice(table, 1, 0, used), slice(given, 1, 0, used));
    } else if (mode_ == Mode::kChunk) {
      launcher_.copy_rows(table, given, {.at = for_each_token(first_slots()), .step = 1});
    } else if (mode_ == Mode::kDecode) {
      launcher_.copy_rows(table, given, {.at = for_each_token(lengths_), .addend = -1});
    } else {
      launcher_.copy_rows(table, given, {.at = buffers_.input("positions").view()});
    }
    return tables == 1 ? contiguous(table.data, table.dtype, {rows, pairs, 2}, table.device) : table;
  }

  KVCache cache_in(const Buffer& buffer, const Tensor& lengths) const {
    const std::int64_t slots = buffer.shape[3], half = s_.kv_heads * slots * s_.dim;
    const auto from = [&](std::int64_t first) {
      return buffer.view({batch_, slots, s_.kv_heads, s_.dim}, {2 * half, s_.dim, slots * s_.dim, 1}, first);
    };
    return {.k = from(0), .v = from(half), .lengths = lengths};
  }

  Partial new_partial() {
    return {launcher_.scratch(tensors_.q.dtype, {batch_, tokens_, s_.heads, s_.dim}),
            launcher_.scratch(DType::kFloat32, {batch_, s_.heads, tokens_})};
  }

  const Settings& s_;
  const Buffers& buffers_;
  Mode mode_;
  Launcher& launcher_;
  std::int64_t batch_ = buffers_.input("qkv").shape[0], tokens_ = buffers_.input("qkv").shape[1];
  Tensor lengths_ = buffers_.input("context_lengths").view();
  Tensors tensors_{};
  Options options_{};
};

class EdgeLlm final : public Logic {
 public:
  explicit EdgeLlm(const Settings& settings) : s_(settings) {
    if (s_.heads % s_.kv_heads != 0) {
      refuse("num_q_heads is ", s_.heads, "; it must be a multiple of num_kv_heads, ", s_.kv_heads);
    }
  }

  ShapeExpr output_shape(std::string_view output, std::span<const ShapeExpr> inputs) const override {
    const ShapeExpr &qkv = inputs[0], &cache = inputs[1];
    if (qkv.size() != 3 || cache.size() != 5) {
      refuse("qkv and cache have ", qkv.size(), " and ", cache.size(), " axes; they must have 3 and 5. ",
             edge_llm_attention().identity.note);
    }
    if (output == "out") return {qkv[0], qkv[1], s_.heads, s_.dim};
    return s_.delta ? ShapeExpr{qkv[0], 2, s_.kv_heads, qkv[1], s_.dim} : cache;
  }

  void enqueue(const Buffers& buffers, Launcher& launcher) const override {
    check_shapes(buffers);
    if (buffers.input("qkv").elements() > 0) return take_step(buffers, checked_mode(buffers), launcher);
    if (!s_.delta) launcher.copy_unless_same(buffers.output("present"), buffers.input("cache"));
  }

  // A profile bounds each input on its own, so the largest shapes need not agree. Those of qkv decide.
  void size_workspace(const Buffers& largest, Launcher& launcher) const override {
    largest.input("qkv").expect({kAny, kAny, width()});
    largest.input("cache").expect({kAny, 2, s_.kv_heads, kAny, s_.dim});
    check_rope(largest.input("rope"));
    const std::int64_t batch = largest.input("qkv").shape[0], tokens = largest.input("qkv").shape[1];
    if (batch * tokens == 0) return;
    Buffers agreed = largest;
    for (Buffer& input : agreed.inputs) {
      if (input.name == "context_lengths" || input.name == "start_index") input.shape = {batch};
      if (input.name == "cache") input.shape[0] = batch;
      if (input.name == "rope" && input.shape[0] > 1) input.shape[0] = batch;
      if (input.name == "tree_mask") input.shape = {batch, tokens, words_for(tokens)};
      if (input.name == "positions") input.shape = {batch, tokens};
    }
    agreed.outputs[0].shape = {batch, tokens, s_.heads, s_.dim};
    agreed.outputs[1].shape = {batch, 2, s_.kv_heads, present_slots(agreed), s_.dim};
    for (const Mode mode : {Mode::kPrefill, Mode::kChunk, Mode::kDecode}) take_step(agreed, mode, launcher);
    if (s_.tree) take_step(agreed, Mode::kTree, launcher);
  }

 private:
  std::int64_t width() const { return (s_.heads + std::int64_t{2} * s_.kv_heads) * s_.dim; }

  std::int64_t present_slots(const Buffers& buffers) const {
    return s_.delta ? buffers.input("qkv").shape[1] : buffers.input("cache").shape[3];
  }

  void check_rope(const Buffer& rope) const {
    rope.expect({kAny, kAny, kAny});
    if (const std::int64_t channels = rope.shape[2]; channels < 2 || channels % 2 != 0 || channels > s_.dim) {
      refuse("rope has rows of ", channels, "; they must be even, and from 2 to head_size, ", s_.dim);
    }
  }

  void check_shapes(const Buffers& buffers) const {
    const Buffer &qkv = buffers.input("qkv"), &cache = buffers.input("cache"), &rope = buffers.input("rope");
    qkv.expect({kAny, kAny, width()});
    const std::int64_t batch = qkv.shape[0];
    cache.expect({batch, 2, s_.kv_heads, kAny, s_.dim});
    buffers.input("context_lengths").expect({batch});
    check_rope(rope);
    if (rope.shape[0] != 1) rope.expect({batch, kAny, kAny});
    if (const Buffer& start = buffers.input("start_index"); start.elements() > 0) start.expect({batch});
    buffers.input("positions").expect({kAny, kAny});
    buffers.output("out").expect({batch, qkv.shape[1], s_.heads, s_.dim});
    buffers.output("present").expect({batch, 2, s_.kv_heads, present_slots(buffers), s_.dim});
  }

  Mode checked_mode(const Buffers& buffers) const {
    const std::int64_t batch = buffers.input("qkv").shape[0], tokens = buffers.input("qkv").shape[1];
    if (buffers.input("start_index").elements() == 0) return Mode::kPrefill;
    if (tokens == 1) return Mode::kDecode;
    if (!s_.tree || buffers.input("positions").shape[1] == 1) return Mode::kChunk;
    buffers.input("positions").expect({batch, tokens});
    // Edge-LLM's own profiles for EAGLE have more words than a row needs.
    const Buffer& mask = buffers.input("tree_mask");
    mask.expect({batch, tokens, kAny});
    mask.expect({batch, tokens, std::max(mask.shape[2], words_for(tokens))});
    return Mode::kTree;
  }

  void take_step(const Buffers& buffers, Mode mode, Launcher launcher) const {
    Step step(s_, buffers, mode, launcher);
    return s_.delta ? step.write_delta() : step.update_cache();
  }

  Settings s_;
};

}  // namespace

const PluginSpec& edge_llm_attention() {
  using enum Type;
  const std::vector halves{kFloat16, kBFloat16};
  const auto with_tree = [](const Settings& s) { return s.tree; };
  constexpr FieldType kInt = FieldType::kInt32;
  constexpr Limits kHeads{1, 1 << 20};
  static const PluginSpec spec = describe<EdgeLlm, Settings>(
      {"AttentionPlugin",
       "",
       PluginSpec::Interface::kV2,
       "Foveal implements the contract of Edge-LLM 0.4.0. Later releases changed it under the same name, and their "
       "networks are not supported",
       /*is_nvidias=*/true,
       {"sliding_window_size", "attention_scale", "skip_softmax_scale_factor"}},
      {{&Settings::heads, {"num_q_heads", kInt, kHeads, "H"}},
       {&Settings::kv_heads, {"num_kv_heads", kInt, kHeads, "Hkv"}},
       {&Settings::dim, {"head_size", kInt, {2, kLargestHead}, "D"}},
       {&Settings::tree, {"enable_tree_attention", kInt, kFlag}},
       {&Settings::delta,
        {"enable_delta_kv_output", kInt, kFlag, "`present` holds only the new tokens; by default 0",
         /*optional=*/true}}},
      {{{"qkv", halves, "[B, S, (H + 2 Hkv) D]"}},
       {{"cache", halves, "[B, 2, Hkv, capacity, D]", "", "qkv"}},
       {{"context_lengths", {kInt32}, "[B]"}},
       {{"rope", {kFloat32}, "[B or 1, positions, R]: R / 2 cosines, then R / 2 sines"}},
       {{"start_index", {kInt32}, "[B] or [0]"}},
       {{"tree_mask", {kInt32}, "[B, S, ceil(S / 32) or more]", "enable_tree_attention"}, with_tree},
       {{"positions", {kInt32}, "[B, S or 1]", "enable_tree_attention"}, with_tree}},
      {{{"out", halves, "[B, S, H, D]", "", "qkv"}},
       {{"present", halves, "as `cache`, or [B, 2, Hkv, S, D]", "", "qkv"}}});
  return spec;
}

}  // namespace foveal::trt
