// FovealAttention: scaled dot-product attention on tensors whose heads come before their tokens.
#include <algorithm>
#include <optional>

#include "plugin/errors.h"
#include "plugin/spec.h"

namespace foveal::trt {
namespace {

struct Settings {
  Causal causal = Causal::kNone;
  std::optional<double> scale{};
  bool has_mask = false;
  Precision precision = Precision::kNative;
};

class Sdpa final : public Logic {
 public:
  explicit Sdpa(const Settings& settings) : settings_(settings) {}

  ShapeExpr output_shape(std::string_view, std::span<const ShapeExpr> inputs) const override {
    const ShapeExpr &q = inputs[0], &v = inputs[2];
    if (q.size() != 4 || v.size() != 4) refuse("q and v have ", q.size(), " and ", v.size(), " axes; they must have 4");
    return {q[0], q[1], q[2], v[3]};
  }

  void enqueue(const Buffers& buffers, Launcher& launcher) const override {
    const Buffer &q = buffers.input("q"), &k = buffers.input("k"), &v = buffers.input("v"),
                 &out = buffers.output("out");
    q.expect({kAny, kAny, kAny, kAny});
    k.expect({q.shape[0], kAny, kAny, q.shape[3]});
    v.expect({q.shape[0], k.shape[1], k.shape[2], kAny});
    out.expect({q.shape[0], q.shape[1], q.shape[2], v.shape[3]});
    const auto tokens_first = [](const Buffer& buffer) { return permute(buffer.view(), {0, 2, 1, 3}); };
    launcher.attend({tokens_first(q), tokens_first(k), tokens_first(v), tokens_first(out)}, nullptr,
                    {.mask = {.causal = settings_.causal, .dense = buffers.input("mask").view()},
                     .score = {.scale = settings_.scale},
                     .quantization = {.precision = settings_.precision}});
  }

  // A profile bounds each input on its own, so the largest shapes need not agree. Those of q and k decide.
  void size_workspace(const Buffers& largest, Launcher& launcher) const override {
    for (const char* name : {"q", "k", "v"}) largest.input(name).expect({kAny, kAny, kAny, kAny});
    Buffers agreed = largest;
    Shape &q = agreed.inputs[0].shape, &k = agreed.inputs[1].shape, &v = agreed.inputs[2].shape;
    k = {q[0], k[1], k[2], q[3]};
    v = {q[0], k[1], k[2], v[3]};
    agreed.outputs[0].shape = {q[0], q[1], q[2], v[3]};
    if (settings_.has_mask) {
      const Shape scores{q[0], q[1], q[2], k[2]};
      Shape& mask = agreed.inputs[3].shape;
      for (int back = 1; back <= std::min(std::ssize(mask), std::ssize(scores)); ++back) {
        if (mask.end()[-back] > 1) mask.end()[-back] = scores.end()[-back];
      }
    }
    enqueue(agreed, launcher);
  }

 private:
  Settings settings_;
};

}  // namespace

const PluginSpec& foveal_attention() {
  using enum Type;
  const std::vector floats{kFloat32, kFloat16, kBFloat16};
  constexpr bool kOptional = true;
  static const PluginSpec spec = describe<Sdpa, Settings>(
      {"FovealAttention", "", PluginSpec::Interface::kV3},
      {{&Settings::causal,
        {"causal", FieldType::kInt32, {0, 2}, "0 none (the default), 1 bottom-right, 2 top-left", kOptional}},
       {&Settings::scale, {"scale", FieldType::kFloat32, {}, "by default 1 / sqrt(D)", kOptional}},
       {&Settings::has_mask, {"has_mask", FieldType::kInt32, kFlag, "by default 0", kOptional}},
       {&Settings::precision,
        {"precision", FieldType::kInt32, {0, 3}, "0 native (the default), 1 8-bit, 2 FP8, 3 INT8", kOptional}}},
      {{{"q", floats, "[B, H, S, D]"}},
       {{"k", floats, "[B, Hkv, Sk, D]", "", "q"}},
       {{"v", floats, "[B, Hkv, Sk, Dv]", "", "q"}},
       {{"mask",
         {kBool, kFloat32, kFloat16, kBFloat16},
         "broadcasts to [B, H, S, Sk]; true keeps, a float is added",
         "has_mask"},
        [](const Settings& s) { return s.has_mask; }}},
      {{{"out", floats, "[B, H, S, Dv]", "", "q"}}});
  return spec;
}

}  // namespace foveal::trt
