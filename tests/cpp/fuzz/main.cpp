// foveal_fuzz FIRST COUNT
//
// Each seed makes a valid call, and then many mutants of it. Through the C API a mutant must succeed, or be refused
// with nothing written. With a COUNT of 1 each mutant is printed before it runs.
#include <cstdio>

#include "../gpus.h"
#include "../random_call.h"
#include "checking_gpu.h"
#include "cpu/machine.h"
#include "fields.h"
#include "misuse.h"
#include "mutant.h"
#include "through_c.h"

namespace foveal::test {
namespace {

using core::Arguments;

constexpr int kMutantsPerSeed = 100;

template <class Item>
Item& any_of(Data& random, std::span<Item> items) {
  return items[random.below(std::ssize(items))];
}

#define FOVEAL_ADD(field) mutant.add(#field, field)
#define FOVEAL_ADD_WRITTEN(field) mutant.add_written(#field, field)

struct AddOption {
  Mutant& mutant;

  void operator()(const char* name, auto& scalar) const { mutant.add(name, scalar); }
  void operator()(const char* name, Tensor& tensor) const {
    option_named(name).written == core::Written::kNever ? mutant.add(name, tensor) : mutant.add_written(name, tensor);
  }
};

auto unless_refused(auto plan) -> std::optional<decltype(plan())> {
  try {
    return plan();
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

// What the functions that only plan make of a call. Empty if they refuse it.
std::string plan_of(const auto& call, const Context& context) {
  using through_c::explain, through_c::workspace_bound, through_c::workspace_bytes;  // and core's, for a core::Call
  const auto bytes = unless_refused([&] { return workspace_bytes(call, context); });
  if (!bytes) return {};
  // The bound alone may be refused, since a smaller call can need more workspace than any GPU has.
  const std::size_t bound = unless_refused([&] { return workspace_bound(call, context); }).value_or(*bytes);
  if (bound >> 62 != 0) throw std::logic_error("the size of the workspace has overflowed");
  if (*bytes > bound) throw std::logic_error("the workspace is larger than its bound");
  return core::join(*bytes, " of ", bound, " bytes for ", explain(call, context));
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
    call.options.mask.key_list = {};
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

// Turns a cache with memory of its own for V into NVFP4, if its sizes allow.
void to_nvfp4(Data& random, KVCache& cache) {
  if ((cache.k.shape[3] | cache.v.shape[3]) % 16 != 0 || cache.k.data == cache.v.data || cache.second_k) return;
  for (auto [pool, scales] : {std::pair{&cache.k, &cache.k_block_scales}, {&cache.v, &cache.v_block_scales}}) {
    std::vector<Int> shape = shape_of(*pool);
    shape.back() /= 2;
    *pool = random.blank(DType::kFloat4E2M1x2, shape);
    shape.back() /= 8;
    *scales = random.normal(DType::kFloat8E4M3, shape);
  }
}

// Of a call whose views are valid. The reference visits every key, even those that a ring has long lost.
bool is_quick(const Arguments& call, Backend backend) {
  const auto size = [](const Tensor& tensor, int axis) { return double(core::size_of(tensor, axis)); };
  const Tensor &q = call.tensors.q, &k = call.cache ? call.cache->k : call.tensors.k;
  double keys = size(k, core::kTokenAxis) * (call.cache ? size(call.cache->page_table, -1) : 1);
  if (call.cache && call.cache->ring && call.cache->lengths.data != nullptr && backend == Backend::kReference) {
    for (const double length : values_of(call.cache->lengths)) keys = std::max(keys, length);
  }
  if (const KeyList& list = call.options.mask.key_list; list.indices) {
    keys = std::max(keys, size(list.indices, -1) * double(list.keys));
  }
  const double rows = size(q, -4) * size(q, core::kTokenAxis) * size(q, core::kHeadAxis);
  return rows * keys * (size(q, core::kChannelAxis) + 32) < (backend == Backend::kReference ? 1e6 : 2e7);
}

class Fuzzer {
 public:
  explicit Fuzzer(bool verbose) : verbose_(verbose) {}

  void run(unsigned seed) {
    Data random(seed);
    const int kind = random.below(12);
    if (kind == 0) return fuzz_tables(random);
    if (kind == 1) return fuzz_merge(random);
    if (kind == 2) return fuzz_write_cache(random);
    if (kind == 3) misuse_c_api(random);
    const auto codes =
        random.pick<std::optional<DType>>({{}, {}, {}, {}, DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kInt8});
    const auto precision =
        random.one_in(4) ? random.pick({Precision::kEightBit, Precision::kFp8, Precision::kInt8}) : Precision::kNative;
    RandomCall call(seed, codes, precision, RandomCall::Size::kTiny);
    const auto [tensors, cache, options] = call.arguments();
    Arguments arguments{tensors, cache, options};
    narrow(random, arguments);
    if (!cache && random.one_in(6)) {
      arguments.options.mask = {};
      arguments.options.score = {.sinks = options.score.sinks};
      arguments.options.sparsity = {random.normal(), random.words({2, 2})};
    }
    if (cache && random.one_in(2)) to_nvfp4(random, *arguments.cache);
    for (int i = 0; i < kMutantsPerSeed; ++i) fuzz_attention(random, arguments, call.is_latent());
  }

  // A run in which nearly every call ends one way has tested little.
  bool report() const {
    std::printf("%lld calls succeeded, and %lld were refused\n", succeeded_, refused_);
    return verbose_ || std::min(succeeded_, refused_) * 5 > succeeded_ + refused_;
  }

 private:
  void fuzz_attention(Data& random, Arguments call, bool latent) {
    Mutant mutant(random);
    for_each_field(call, AddOption{mutant});
    if (auto& cache = call.cache; latent) {
      cache->v.strides = cache->k.strides;
      cache->second_v.strides = cache->second_k.strides;
      mutant.share(cache->v, cache->k);
      mutant.share(cache->second_v, cache->second_k);
    }
    Context context = prepare(random, mutant);

    std::string plan;
    mutant.survives([&] {
      plan = plan_of(call, context);
      if (plan != plan_of(call.call(), context)) throw std::logic_error("C and C++ disagree on a plan");
      context.workspace_size = through_c::workspace_bytes(call, context);
    });
    if (!plan.empty() && !on_gpu(context) && !is_quick(call, context.backend)) return;
    attempt(random, mutant, context, [&] {
      through_c::attend(call, context);
      if (plan.empty()) throw std::logic_error("a call ran that planning refuses");
    });
  }

  void fuzz_write_cache(Data& random) {
    const Int tokens = 1 + random.below(6), pages = 2 + random.below(3), page_size = random.pick({1, 3, 16});
    const Int dim = random.pick({7, 8, 32, 64, 512, 576}), heads = dim < 512 ? 1 + random.below(3) : 1;
    const DType dtype = kDTypes[random.below(3)], stored = random.pick({dtype, DType::kFloat8E4M3, DType::kInt8});
    const bool scattered = random.one_in(2);
    Arguments given{.cache = KVCache{}};
    for (Tensor* input : {&given.tensors.k, &given.tensors.v}) {
      *input = random.normal(dtype, {tokens, heads, dim}, scattered);
    }
    for (Tensor* pool : {&given.cache->k, &given.cache->v}) {
      *pool = random.normal(stored, {pages, page_size, heads, dim}, scattered);
    }
    if (stored != dtype) given.cache->k_scale = random.uniform({heads}, 0.5, 1);
    if (dim >= 512) {  // records
      const Tensor records = random.blank(DType::kUInt8, {pages, page_size, 1, dim == 512 ? 584 : 656});
      given.cache = KVCache{.k = records, .v = records};
      given.cache->v.shape[3] = 512;
      given.tensors.v = {};
    } else if (random.one_in(2)) {
      to_nvfp4(random, *given.cache);
    }
    const Tensor given_slots = filled(random.blank(random.pick({DType::kInt32, DType::kInt64}), {tokens}),
                                      [&](const Index& i) { return i[3] < pages * page_size ? i[3] : -1; });
    for (int i = 0; i < kMutantsPerSeed; ++i) {
      Arguments call = given;
      Tensor slots = given_slots;
      Mutant mutant(random);
      FOVEAL_ADD(call.tensors.k), FOVEAL_ADD(call.tensors.v), FOVEAL_ADD(slots);
      for_each_field(*call.cache, AddOption{mutant});
      const Context context = prepare(random, mutant);
      attempt(random, mutant, context, [&] { through_c::write_cache(call, slots, context); });
    }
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
      attempt(random, mutant, context, [&] {
        through_c::merge({parts.data(), drops_parts ? 0 : parts.size()}, result, context);
      });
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
        if (kind < 5) through_c::fill_rope_table(table, frequencies);
        if (kind == 5) through_c::fill_alibi_slopes(table, shard);
        if (kind == 6) through_c::fill_logn_table(table, trained_length);
        for (const double entry : values_of(table)) {
          if (!std::isfinite(entry)) throw std::logic_error("a table is not finite");
        }
      });
    }
  }

  static void add_scaling(Mutant& mutant, int kind, RopeFrequencies& frequencies) {
    const decltype(frequencies.scaling) scalings[] = {LinearScaling{}, DynamicNtkScaling{2, 8}, Llama3Scaling{},
                                                      YarnScaling{2, 8},
                                                      LongRopeScaling{2, 8, {1, 1, 1, 1}, {1, 2, 3, 4}}};
    frequencies.scaling = scalings[kind];
    for_each_field(frequencies, [&](const char* name, auto& field) { mutant.add(name, field); });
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
    } catch (const std::runtime_error&) {
      if (gpu_->launches <= CheckingGpu::kMostLaunches) throw;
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
