// foveal_fuzz FIRST COUNT
//
// Each seed makes a valid call of the public API, and then many mutants of it. A mutant must succeed, or be refused
// with nothing written. With a COUNT of 1 each mutant is printed before it runs.
#include <cstdio>

#include "../gpus.h"
#include "../random_call.h"
#include "checking_gpu.h"
#include "cpu/machine.h"
#include "foveal/tables.h"
#include "mutant.h"

namespace foveal::test {
namespace {

using Arguments = RandomCall::Arguments;

constexpr int kMutantsPerSeed = 100;

template <class Item>
Item& any_of(Data& random, std::span<Item> items) {
  return items[random.below(std::ssize(items))];
}

#define FOVEAL_ADD(field) mutant.add(#field, field)
#define FOVEAL_ADD_WRITTEN(field) mutant.add_written(#field, field)

void add_fields(Mutant& mutant, Tensors& tensors) {
  auto& [q, k, v, out, lse] = tensors;
  FOVEAL_ADD(q), FOVEAL_ADD(k), FOVEAL_ADD(v), FOVEAL_ADD_WRITTEN(out), FOVEAL_ADD_WRITTEN(lse);
}

// A binding must name every member, so a new option cannot be forgotten here.
void add_fields(Mutant& mutant, Options& options) {
  auto& [sequences, inputs, rope, mask, score, quantization, batch_invariant] = options;
  FOVEAL_ADD(batch_invariant);

  auto& [q_offsets, kv_offsets, q_lengths, kv_lengths, max_q_len, max_kv_len] = sequences;
  FOVEAL_ADD(q_offsets), FOVEAL_ADD(kv_offsets), FOVEAL_ADD(q_lengths), FOVEAL_ADD(kv_lengths);
  FOVEAL_ADD(max_q_len), FOVEAL_ADD(max_kv_len);

  auto& [bias, norm, logn] = inputs;
  FOVEAL_ADD(bias.q), FOVEAL_ADD(bias.k), FOVEAL_ADD(bias.v);
  FOVEAL_ADD(norm.q), FOVEAL_ADD(norm.k), FOVEAL_ADD(norm.epsilon), FOVEAL_ADD(logn);

  auto& [table, style, first_channel, axes, positions, position_offsets] = rope;
  FOVEAL_ADD(table), FOVEAL_ADD(style), FOVEAL_ADD(first_channel);
  FOVEAL_ADD(axes), FOVEAL_ADD(positions), FOVEAL_ADD(position_offsets);

  auto& [causal, window, dense, chunk, prefix_lengths, sink_tokens, sparse, map, bits, tree] = mask;
  FOVEAL_ADD(causal), FOVEAL_ADD(window.left), FOVEAL_ADD(window.right), FOVEAL_ADD(dense), FOVEAL_ADD(chunk);
  FOVEAL_ADD(prefix_lengths), FOVEAL_ADD(sink_tokens), FOVEAL_ADD(map.keep), FOVEAL_ADD(map.rows), FOVEAL_ADD(map.keys);
  FOVEAL_ADD(bits.words), FOVEAL_ADD(bits.layout), FOVEAL_ADD(bits.first_rows);
  FOVEAL_ADD(tree.words), FOVEAL_ADD(tree.depths);
  if (sparse) {
    FOVEAL_ADD(sparse->block_size), FOVEAL_ADD(sparse->local_blocks);
    FOVEAL_ADD(sparse->vertical_stride), FOVEAL_ADD(sparse->head_step);
  }

  auto& [scale, softcap, sinks, alibi, relative] = score;
  FOVEAL_ADD(scale), FOVEAL_ADD(softcap), FOVEAL_ADD(sinks);
  FOVEAL_ADD(alibi.slopes), FOVEAL_ADD(alibi.scaled), FOVEAL_ADD(alibi.symmetric);
  FOVEAL_ADD(relative.table), FOVEAL_ADD(relative.max_distance), FOVEAL_ADD(relative.bidirectional);

  auto& [precision, scales, out_scale, out_block_scales, first_out_token] = quantization;
  FOVEAL_ADD(precision), FOVEAL_ADD(scales.q), FOVEAL_ADD(scales.k), FOVEAL_ADD(scales.v), FOVEAL_ADD(out_scale);
  FOVEAL_ADD_WRITTEN(out_block_scales), FOVEAL_ADD(first_out_token);
}

void add_fields(Mutant& mutant, KVCache& cache) {
  auto& [cache_k, cache_v, lengths, page_table, left_padding, lengths_include_new, v_page_table, second_k, second_v,
         ring, position_shift, beams, cache_k_scale, cache_v_scale] = cache;
  FOVEAL_ADD_WRITTEN(cache_k), FOVEAL_ADD_WRITTEN(cache_v), FOVEAL_ADD_WRITTEN(second_k), FOVEAL_ADD_WRITTEN(second_v);
  FOVEAL_ADD(lengths), FOVEAL_ADD(page_table), FOVEAL_ADD(v_page_table), FOVEAL_ADD(left_padding);
  FOVEAL_ADD(lengths_include_new), FOVEAL_ADD(position_shift), FOVEAL_ADD(cache_k_scale), FOVEAL_ADD(cache_v_scale);
  FOVEAL_ADD(beams.indirection), FOVEAL_ADD(beams.prompt_lengths);
  if (ring) FOVEAL_ADD(ring->size), FOVEAL_ADD(ring->start);
}

std::vector<Int> shape_of(const Tensor& tensor) { return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}; }

// RandomCall has neither inputs nor outputs of 8 bits.
void narrow(Data& random, Arguments& call) {
  auto& [q, k, v, out, lse] = call.tensors;
  Quantization& quantization = call.options.quantization;
  const Int heads = core::size_of(q, core::kHeadAxis), v_dim = core::size_of(out, core::kChannelAxis);
  if (!call.cache && random.one_in(3)) {
    for (Tensor* input : {&q, &k, &v}) *input = random.normal(DType::kFloat8E4M3, shape_of(*input));
    out = random.blank(DType::kBFloat16, shape_of(out));
    quantization.qkv_scales.q = random.uniform({heads}, 0.5, 1);
    quantization.qkv_scales.k = quantization.qkv_scales.v = random.uniform({1}, 0.5, 1);
    call.options.inputs = {};
    call.options.rope = {};
  }
  if (!random.one_in(4)) return;
  const bool nvfp4 = v_dim % 16 == 0;
  std::vector<Int> shape = shape_of(out);
  shape.back() /= nvfp4 ? 2 : 1;
  out = random.blank(nvfp4 ? DType::kFloat4E2M1x2 : DType::kFloat8E4M3, shape);
  quantization.out_scale = random.uniform({1}, 0.5, 2);
  if (!nvfp4) return;
  const Int tokens = core::size_of(q, -4) * core::size_of(q, core::kTokenAxis);
  quantization.out_block_scales =
      random.blank(DType::kFloat8E4M3, {round_up<Int>(tokens, 128), round_up<Int>(heads * v_dim / 16, 4)});
}

// Of a call whose views are valid. The reference visits every key, even those that a ring has long lost.
bool is_quick(const Arguments& call, Backend backend) {
  const auto size = [](const Tensor& tensor, int axis) { return double(core::size_of(tensor, axis)); };
  const Tensor &q = call.tensors.q, &k = call.cache ? call.cache->k : call.tensors.k;
  double keys = size(k, core::kTokenAxis) * (call.cache ? size(call.cache->page_table, -1) : 1);
  if (call.cache && call.cache->ring && call.cache->lengths.data != nullptr && backend == Backend::kReference) {
    for (const double length : values_of(call.cache->lengths)) keys = std::max(keys, length);
  }
  const double rows = size(q, -4) * size(q, core::kTokenAxis) * size(q, core::kHeadAxis);
  return rows * keys * (size(q, core::kChannelAxis) + 32) < (backend == Backend::kReference ? 1e6 : 2e7);
}

class Fuzzer {
 public:
  explicit Fuzzer(bool verbose) : verbose_(verbose) {}

  void run(unsigned seed) {
    Data random(seed);
    const int kind = random.below(10);
    if (kind == 0) return fuzz_tables(random);
    if (kind == 1) return fuzz_merge(random);
    const auto codes = random.pick<std::optional<DType>>({{}, {}, {}, DType::kFloat8E4M3, DType::kInt8});
    const auto precision = random.one_in(4) ? random.pick({Precision::kEightBit, Precision::kFp8}) : Precision::kNative;
    RandomCall call(seed, codes, precision, RandomCall::Size::kTiny);
    Arguments arguments = call.arguments();
    narrow(random, arguments);
    for (int i = 0; i < kMutantsPerSeed; ++i) fuzz_attention(random, arguments, call.is_latent());
  }

  // A run in which nearly every call ends one way has tested little.
  bool report() const {
    std::printf("%lld calls succeeded, and %lld were refused\n", succeeded_, refused_);
    return verbose_ || std::min(succeeded_, refused_) * 5 > succeeded_ + refused_;
  }

 private:
  void fuzz_attention(Data& random, Arguments call, bool latent) {
    auto& [tensors, cache, options] = call;
    Mutant mutant(random);
    add_fields(mutant, tensors);
    add_fields(mutant, options);
    if (cache) add_fields(mutant, *cache);
    if (latent) {
      cache->v.strides = cache->k.strides;
      cache->second_v.strides = cache->second_k.strides;
      mutant.share(cache->v, cache->k);
      mutant.share(cache->second_v, cache->second_k);
    }
    Context context = prepare(random, mutant);

    const bool valid = mutant.survives([&call, &context] {
      const auto& [tensors, cache, options] = call;
      context.workspace_size =
          cache ? workspace_bytes(tensors, *cache, options, context) : workspace_bytes(tensors, options, context);
      if (context.workspace_size >> 62 != 0) throw std::logic_error("the size of the workspace has overflowed");
      cache ? explain(tensors, *cache, options, context) : explain(tensors, options, context);
    });
    if (valid && !on_gpu(context) && !is_quick(call, context.backend)) return;
    attempt(random, mutant, context, [&call, &context, valid] {
      const auto& [tensors, cache, options] = call;
      cache ? cached_attention(tensors, *cache, options, context) : attention(tensors, options, context);
      if (!valid) throw std::logic_error("a call ran that explain refuses");
    });
  }

  void fuzz_merge(Data& random) {
    const bool packed = random.one_in(2);
    const Int batch = 1 + random.below(3), tokens = 1 + random.below(5), heads = 1 + random.below(3);
    const Int dim = random.pick({1, 7, 8, 32});
    std::vector<Partial> given(random.pick({2, 3, 4, 33}));
    for (auto& [out, lse] : given) {
      out = random.normal(kDTypes[random.below(3)],
                          packed ? std::vector{tokens, heads, dim} : std::vector{batch, tokens, heads, dim}, packed);
      lse = random.normal(DType::kFloat32, packed ? std::vector{heads, tokens} : std::vector{batch, heads, tokens});
    }
    for (int i = 0; i < kMutantsPerSeed; ++i) {
      std::vector<Partial> parts(given.begin() + 1, given.end());
      Partial result = given.front();
      bool drops_parts = false;
      Mutant mutant(random);
      FOVEAL_ADD_WRITTEN(result.out), FOVEAL_ADD_WRITTEN(result.lse), FOVEAL_ADD(drops_parts);
      for (Partial& part : parts) FOVEAL_ADD(part.out), FOVEAL_ADD(part.lse);
      const Context context = prepare(random, mutant);
      attempt(random, mutant, context, [&] { merge({parts.data(), drops_parts ? 0 : parts.size()}, result, context); });
    }
  }

  void fuzz_tables(Data& random) {
    const Tensor rope = random.blank(DType::kFloat32, {1 + random.below(20), 4, 2}, random.one_in(2));
    const Tensor list = random.blank(DType::kFloat32, {1 + random.below(20)});
    for (int i = 0; i < kMutantsPerSeed; ++i) {
      const int kind = random.below(7);
      Tensor table = kind < 5 ? rope : list;
      RopeFrequencies frequencies;
      HeadShard shard{1, 3};
      Int trained_length = 8;
      Mutant mutant(random);
      FOVEAL_ADD_WRITTEN(table);
      if (kind < 5) add_scaling(mutant, kind, frequencies);
      if (kind == 5) FOVEAL_ADD(shard.rank), FOVEAL_ADD(shard.ranks);
      if (kind == 6) FOVEAL_ADD(trained_length);
      prepare(random, mutant);
      attempt(random, mutant, {}, [&] {
        if (kind < 5) fill_rope_table(table, frequencies);
        if (kind == 5) fill_alibi_slopes(table, shard);
        if (kind == 6) fill_logn_table(table, trained_length);
        for (const double entry : values_of(table)) {
          if (!std::isfinite(entry)) throw std::logic_error("a table is not finite");
        }
      });
    }
  }

  static void add_scaling(Mutant& mutant, int kind, RopeFrequencies& frequencies) {
    auto& [theta, scaling, length] = frequencies;
    FOVEAL_ADD(theta), FOVEAL_ADD(length);
    const auto extend = [&mutant](auto& chosen) { FOVEAL_ADD(chosen.factor), FOVEAL_ADD(chosen.trained_length); };
    if (kind == 0) {
      mutant.add("factor", scaling.emplace<LinearScaling>().factor);
    } else if (kind == 1) {
      extend(scaling.emplace<DynamicNtkScaling>(DynamicNtkScaling{2, 8}));
    } else if (kind == 2) {
      auto& llama = scaling.emplace<Llama3Scaling>();
      extend(llama), FOVEAL_ADD(llama.low_freq_factor), FOVEAL_ADD(llama.high_freq_factor);
    } else if (kind == 3) {
      auto& yarn = scaling.emplace<YarnScaling>(YarnScaling{2, 8});
      extend(yarn), FOVEAL_ADD(yarn.beta_fast), FOVEAL_ADD(yarn.beta_slow), FOVEAL_ADD(yarn.truncate);
      FOVEAL_ADD(yarn.mscale), FOVEAL_ADD(yarn.mscale_all_dim), FOVEAL_ADD(yarn.magnitude);
    } else {
      auto& rope = scaling.emplace<LongRopeScaling>(LongRopeScaling{2, 8, {1, 1, 1, 1}, {1, 2, 3, 4}});
      extend(rope), FOVEAL_ADD(rope.short_factors[1]), FOVEAL_ADD(rope.long_factors[2]);
      FOVEAL_ADD(rope.short_magnitude), FOVEAL_ADD(rope.long_magnitude);
    }
  }

  static bool on_gpu(const Context& context) { return context.backend >= Backend::kCudaPortable; }

  // Spoils the call, and chooses where it runs.
  Context prepare(Data& random, Mutant& mutant) {
    mutant.mutate();
    mutant.allocate();
    gpu_ = &any_of<CheckingGpu>(random, gpus_);
    cuda::attach_host_gpu(gpu_);
    const Backend best_gpu = gpu_->info().arch == 90 ? Backend::kCudaHopper : Backend::kCudaPortable;
    const Backend on_host = random.pick({Backend::kAuto, Backend::kCpu, Backend::kCpu, Backend::kReference});
    const Backend backend = mutant.is_backed() && !random.one_in(3) ? on_host : best_gpu;
    if (verbose_) std::printf("\n%son backend %d, or %s\n", mutant.history().c_str(), int(backend), gpu_name());
    void* unmapped = reinterpret_cast<void*>(std::uintptr_t{1} << 56);
    return {.backend = backend, .workspace = unmapped, .state = unmapped};
  }

  void attempt(Data& random, Mutant& mutant, const Context& context, const std::function<void()>& call) {
    if (!mutant.is_backed() && !on_gpu(context)) return;
    const cpu::UseInstructionSet use(*any_of(random, std::span(cpu::supported_instruction_sets())));
    gpu_->launches = 0;
    try {
      const bool succeeded = mutant.survives(call);
      if (!succeeded && gpu_->launches > 0) throw std::logic_error("a kernel was launched before a refusal");
      ++(succeeded ? succeeded_ : refused_);
    } catch (const CheckingGpu::Enough&) {
      ++succeeded_;
    }
  }

  const char* gpu_name() const { return gpu_->info().name.c_str(); }

  bool verbose_;
  long long succeeded_ = 0, refused_ = 0;
  CheckingGpu gpus_[2] = {CheckingGpu(cuda::kH100), CheckingGpu(cuda::kSmall)};
  CheckingGpu* gpu_ = nullptr;
};

}  // namespace
}  // namespace foveal::test

int main(int argc, char** argv) {
  if (argc != 3) return std::puts("usage: foveal_fuzz FIRST_SEED COUNT"), 2;
  const unsigned first = std::stoul(argv[1]), count = std::stoul(argv[2]);
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // a sanitizer ends the process without flushing
  static foveal::test::Fuzzer fuzzer(/*verbose=*/count == 1);
  for (unsigned seed = first; seed < first + count; ++seed) {
    std::printf("seed %u\r", seed);
    fuzzer.run(seed);
  }
  return fuzzer.report() ? 0 : 1;
}
