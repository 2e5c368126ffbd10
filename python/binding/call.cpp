#include "call.h"

#include <nanobind/stl/string_view.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace foveal::python {
namespace {

namespace nb = nanobind;

// The options of a call, each to be read once. A call gives few of them, so a search is faster than a hash.
class Given {
 public:
  Given(const nb::dict& options, Arrays& arrays) : arrays_(arrays) {
    unread_.reserve(options.size());
    for (const auto [name, value] : options) unread_.push_back({nb::cast<std::string_view>(name), value});
  }

  Tensor input(std::string_view name) { return tensor(name, false); }
  Tensor tensor(std::string_view name, bool written) {
    const nb::handle value = take(name);
    if (!value) return {};
    return written ? arrays_.output(value, name) : arrays_.input(value, name);
  }

  bool flag(std::string_view name) {
    const nb::handle value = take(name);
    return value && bool(nb::bool_(value));
  }

  std::optional<std::int64_t> integer(std::string_view name) { return number<std::int64_t>(name, "a 64-bit integer"); }
  std::optional<double> real(std::string_view name) { return number<double>(name, "a number"); }

  template <typename Enum>
  std::optional<Enum> choice(std::string_view name) {
    const std::optional<std::int64_t> index = integer(name);
    return index ? std::optional(Enum(*index)) : std::nullopt;
  }

  void check_all_read() const {
    if (!unread_.empty()) throw TypeError(std::string(unread_.front().name) + " is not an option of this call");
  }

 private:
  struct Entry {
    std::string_view name;
    nb::handle value;
  };

  nb::handle take(std::string_view name) {
    for (Entry& entry : unread_) {
      if (entry.name != name) continue;
      const nb::handle value = entry.value;
      entry = unread_.back();
      unread_.pop_back();
      return value;
    }
    return {};
  }

  template <typename T>
  std::optional<T> number(std::string_view name, const char* kind) {
    const nb::handle value = take(name);
    if (!value) return std::nullopt;
    if (T result{}; nb::try_cast(value, result)) return result;
    throw TypeError(std::string(name) + " is " + nb::repr(value).c_str() + "; pass " + kind);
  }

  std::vector<Entry> unread_;
  Arrays& arrays_;
};

Sequences read_sequences(Given& given) {
  return {.q_offsets = given.input("q_offsets"),
          .kv_offsets = given.input("kv_offsets"),
          .q_lengths = given.input("q_lengths"),
          .kv_lengths = given.input("kv_lengths"),
          .max_q_len = given.integer("max_q_len"),
          .max_kv_len = given.integer("max_kv_len")};
}

Inputs read_inputs(Given& given) {
  return {.qkv_bias = {.q = given.input("qkv_bias.q"), .k = given.input("qkv_bias.k"), .v = given.input("qkv_bias.v")},
          .qk_norm = {.q = given.input("qk_norm.q"),
                      .k = given.input("qk_norm.k"),
                      .epsilon = given.real("qk_norm.epsilon").value_or(QKNorm{}.epsilon)},
          .logn = given.input("logn")};
}

Rope read_rope(Given& given) {
  return {.table = given.input("rope.table"),
          .style = given.choice<Rope::Style>("rope.style").value_or(Rope::Style::kNeox),
          .first_channel = given.integer("rope.first_channel").value_or(0),
          .axes = given.input("rope.axes"),
          .positions = given.input("positions"),
          .position_offsets = given.input("position_offsets")};
}

std::optional<BlockSparse> read_block_sparse(Given& given) {
  const std::optional<std::int64_t> block_size = given.integer("block_sparse.block_size");
  if (!block_size) return std::nullopt;
  return BlockSparse{
      .block_size = *block_size,
      .local_blocks = given.integer("block_sparse.local_blocks").value_or(BlockSparse{}.local_blocks),
      .vertical_stride = given.integer("block_sparse.vertical_stride").value_or(BlockSparse{}.vertical_stride),
      .head_step = given.integer("block_sparse.head_step").value_or(0)};
}

Mask read_mask(Given& given) {
  return {.causal = given.choice<Causal>("causal"),
          .window = {.left = given.integer("window.left"), .right = given.integer("window.right")},
          .dense = given.input("mask"),
          .chunk = given.integer("chunk"),
          .prefix_lengths = given.input("prefix_lengths"),
          .sink_tokens = given.integer("sink_tokens").value_or(0),
          .block_sparse = read_block_sparse(given),
          .block_map = {.keep = given.input("block_map.keep"),
                        .rows = given.integer("block_map.rows").value_or(BlockMap{}.rows),
                        .keys = given.integer("block_map.keys").value_or(BlockMap{}.keys)},
          .bit_mask = {.words = given.input("bit_mask.words"),
                       .layout = given.choice<BitMask::Layout>("bit_mask.layout").value_or(BitMask::Layout::kRows),
                       .first_rows = given.input("bit_mask.first_rows")},
          .tree = {.words = given.input("tree.words"), .depths = given.input("tree.depths")}};
}

Score read_score(Given& given) {
  return {.scale = given.real("scale"),
          .softcap = given.real("softcap").value_or(0),
          .sinks = given.input("sinks"),
          .alibi = {.slopes = given.input("alibi.slopes"),
                    .scaled = given.flag("alibi.scaled"),
                    .symmetric = given.flag("alibi.symmetric")},
          .relative_bias = {.table = given.input("relative_bias.table"),
                            .max_distance = given.integer("relative_bias.max_distance").value_or(0),
                            .bidirectional = given.flag("relative_bias.bidirectional")}};
}

Quantization read_quantization(Given& given) {
  return {.precision = given.choice<Precision>("precision").value_or(Precision::kNative),
          .qkv_scales = {.q = given.input("qkv_scales.q"),
                         .k = given.input("qkv_scales.k"),
                         .v = given.input("qkv_scales.v")},
          .out_scale = given.input("out_scale"),
          .out_block_scales = given.tensor("out_block_scales", true)};
}

Options read_options(Given& given) {
  return {.sequences = read_sequences(given),
          .inputs = read_inputs(given),
          .rope = read_rope(given),
          .mask = read_mask(given),
          .score = read_score(given),
          .quantization = read_quantization(given),
          .batch_invariant = given.flag("batch_invariant")};
}

std::optional<Ring> read_ring(Given& given) {
  if (!given.flag("cache.ring")) return std::nullopt;
  return Ring{.size = given.integer("cache.ring.size"), .start = given.integer("cache.ring.start")};
}

std::optional<KVCache> read_cache(Given& given, bool appends) {
  const Tensor k = given.tensor("cache.k", appends);
  if (!k) return std::nullopt;
  return KVCache{.k = k,
                 .v = given.tensor("cache.v", appends),
                 .lengths = given.input("cache.lengths"),
                 .page_table = given.input("cache.page_table"),
                 .left_padding = given.input("cache.left_padding"),
                 .lengths_include_new = given.flag("cache.lengths_include_new"),
                 .v_page_table = given.input("cache.v_page_table"),
                 .second_k = given.tensor("cache.second_k", appends),
                 .second_v = given.tensor("cache.second_v", appends),
                 .ring = read_ring(given),
                 .position_shift = given.flag("cache.position_shift"),
                 .beams = {.indirection = given.input("cache.beams.indirection"),
                           .prompt_lengths = given.input("cache.beams.prompt_lengths")},
                 .k_scale = given.input("cache.k_scale"),
                 .v_scale = given.input("cache.v_scale")};
}

// From [B, H, S, D]. It takes torch microseconds to make each such view.
void put_tokens_first(Tensors& tensors) {
  for (Tensor* tensor : {&tensors.q, &tensors.k, &tensors.v, &tensors.out}) {
    std::swap(tensor->shape[1], tensor->shape[2]);
    std::swap(tensor->strides[1], tensor->strides[2]);
  }
}

}  // namespace

Call read_call(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse, const nb::dict& options,
               Arrays& arrays) {
  Given given(options, arrays);
  Call call{.tensors = {.q = arrays.input(q, "q"),
                        .k = arrays.input(k, "k"),
                        .v = arrays.input(v, "v"),
                        .out = arrays.output(out, "out"),
                        .lse = arrays.output(lse, "lse")},
            .options = read_options(given),
            .cache = read_cache(given, !k.is_none()),
            .status = given.tensor("state", true).data};
  if (given.flag("heads_first")) put_tokens_first(call.tensors);
  given.check_all_read();
  return call;
}

}  // namespace foveal::python
