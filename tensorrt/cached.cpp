// FovealCachedAttention: RoPE, the append to a linear or paged cache, and causal attention over that cache.
#include <algorithm>
#include <optional>

#include "plugin/spec.h"

namespace foveal::trt {
namespace {

struct Settings {
  std::optional<double> scale{};
  bool has_q_lengths = false, has_rope = false, paged = false, fp8_cache = false;
};

class Cached final : public Logic {
 public:
  explicit Cached(const Settings& settings) : settings_(settings) {}

  ShapeExpr output_shape(std::string_view output, std::span<const ShapeExpr> inputs) const override {
    const ShapeExpr &q = inputs[0], &cache = inputs[3];
    if (q.size() != 4 || cache.size() != 5) {
      refuse("q and cache have ", q.size(), " and ", cache.size(), " axes; they must have 4 and 5");
    }
    return output == "out" ? q : cache;
  }

  void enqueue(const Buffers& buffers, Launcher& launcher) const override {
    check_shapes(buffers);
    const auto view = [&](std::string_view input) { return buffers.input(input).view(); };
    const Buffer& present = buffers.output("present");
    const std::int64_t pages = present.shape[0], heads = present.shape[2], slots = present.shape[3];
    const std::int64_t dim = present.shape[4], half = heads * slots * dim;
    const auto pages_from = [&](std::int64_t first) {
      return present.view({pages, slots, heads, dim}, {2 * half, dim, slots * dim, 1}, first);
    };
    const Tensors tensors{view("q"), view("k"), view("v"), buffers.output("out").view()};
    const KVCache cache{.k = pages_from(0),
                        .v = pages_from(half),
                        .lengths = view("lengths"),
                        .page_table = view("page_table"),
                        .k_scale = view("k_scale"),
                        .v_scale = view("v_scale")};
    Options options{.sequences = {.q_lengths = view("q_lengths"), .kv_lengths = view("q_lengths")},
                    .score = {.scale = settings_.scale}};
    options.rope.table = view("rope");
    launcher.copy_unless_same(present, buffers.input("cache"));
    launcher.attend(tensors, &cache, options);
  }

  // A profile bounds each input on its own, so the largest shapes need not agree. Those of q decide.
  void size_workspace(const Buffers& largest, Launcher& launcher) const override {
    largest.input("q").expect({kAny, kAny, kAny, kAny});
    largest.input("cache").expect({kAny, 2, kAny, kAny, kAny});
    largest.input("page_table").expect({kAny, kAny});
    const Shape& q = largest.input("q").shape;
    Buffers agreed = largest;
    Shape& cache = agreed.inputs[3].shape;
    if (!settings_.paged) cache[0] = q[0];
    for (Buffer& input : agreed.inputs) {
      if (input.name == "k" || input.name == "v") input.shape = {q[0], q[1], cache[2], q[3]};
      if (input.name == "lengths" || input.name == "q_lengths") input.shape = {q[0]};
      if (input.name == "page_table" || (input.name == "rope" && input.rank() == 4)) input.shape[0] = q[0];
    }
    agreed.outputs[0].shape = q;
    agreed.outputs[1].shape = cache;
    enqueue(agreed, launcher);
  }

 private:
  // cached_attention checks the rest.
  void check_shapes(const Buffers& buffers) const {
    const Buffer &q = buffers.input("q"), &cache = buffers.input("cache");
    q.expect({kAny, kAny, kAny, kAny});
    const std::int64_t batch = q.shape[0], dim = q.shape[3];
    cache.expect({settings_.paged ? kAny : batch, 2, kAny, kAny, dim});
    for (const char* name : {"k", "v"}) buffers.input(name).expect({batch, q.shape[1], cache.shape[2], dim});
    for (const char* name : {"lengths", "q_lengths"}) buffers.input(name).expect({batch});
    buffers.output("present").expect({cache.shape[0], 2, cache.shape[2], cache.shape[3], dim});
  }

  Settings settings_;
};

}  // namespace

const PluginSpec& foveal_cached_attention() {
  using enum Type;
  const std::vector floats{kFloat32, kFloat16, kBFloat16};
  const auto flag = [](const char* name, const char* meaning) {
    return Field{name, FieldType::kInt32, kFlag, meaning, /*optional=*/true};
  };
  const auto with_fp8 = [](const Settings& s) { return s.fp8_cache; };
  static const PluginSpec spec = describe<Cached, Settings>(
      {"FovealCachedAttention", "", PluginSpec::Interface::kV3},
      {{&Settings::scale, {"scale", FieldType::kFloat32, {}, "by default 1 / sqrt(D)", /*optional=*/true}},
       {&Settings::has_q_lengths, flag("has_q_lengths", "some rows of q, k and v are padding")},
       {&Settings::has_rope, flag("has_rope", "q and k are rotated, in NeoX pairs")},
       {&Settings::paged, flag("paged", "without it, sequence b owns page b")},
       {&Settings::fp8_cache, flag("fp8_cache", "the cache is E4M3")}},
      {{{"q", floats, "[B, S, H, D]"}},
       {{"k", floats, "[B, S, Hkv, D]", "", "q"}},
       {{"v", floats, "[B, S, Hkv, D]", "", "q"}},
       {{"cache", floats, "[pages, 2, Hkv, page size, D]: keys, then values", "no fp8_cache", "q"},
        [](const Settings& s) { return !s.fp8_cache; }},
       {{"cache", {kFloat8}, "the same", "fp8_cache"}, with_fp8},
       {{"lengths", {kInt32}, "[B]: the tokens already stored"}},
       {{"q_lengths", {kInt32}, "[B]: the new tokens", "has_q_lengths"},
        [](const Settings& s) { return s.has_q_lengths; }},
       {{"rope", {kFloat32}, "[positions, R / 2, 2], or with B first: each cosine beside its sine", "has_rope"},
        [](const Settings& s) { return s.has_rope; }},
       {{"page_table", {kInt32}, "[B, pages per sequence]", "paged"}, [](const Settings& s) { return s.paged; }},
       {{"k_scale", {kFloat32}, "[1] or [Hkv]: a stored key stands for itself times this", "fp8_cache"}, with_fp8},
       {{"v_scale", {kFloat32}, "[1] or [Hkv]", "fp8_cache"}, with_fp8}},
      {{{"out", floats, "[B, S, H, D]", "", "q"}}, {{"present", floats, "as `cache`", "", "cache"}}});
  return spec;
}

}  // namespace foveal::trt
