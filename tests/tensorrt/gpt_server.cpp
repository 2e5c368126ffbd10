#include "gpt_server.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace foveal::trt::model {
namespace {

using test::kNaN;

constexpr int kPool = 1, kLayersInPool = 3, kLayerInPool = 2;  // of two pools
constexpr int kEncoderLengths[] = {30, 9, 17, 26, 3}, kLongestEncoder = 30;
constexpr double kFp8Scale = 4, kFp4Scale = 24;

template <class ValueAt>
Buffer tabulate(Rig& rig, Type type, const Shape& shape, ValueAt value_at) {
  Values values(Buffer{.shape = shape}.elements());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = value_at(int(i));
  return rig.listed(type, shape, values);
}

int round_up(int x, int multiple) { return (x + multiple - 1) / multiple * multiple; }
double turn(double angle, int entry) { return entry % 2 == 0 ? std::cos(angle) : std::sin(angle); }

double relative_error(const Values& actual, const Values& expected) {
  double error = 0, norm = 1e-30;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

// For one token. Rounding alone costs about a third of the first three, 0.03 in FP8 and 0.1 in FP4.
double tolerance_of(Type type, bool fp8_products = false) {
  if (type == Type::kFloat4) return fp8_products ? 0.2 : 0.15;
  if (type == Type::kFloat8) return fp8_products ? 0.15 : 0.04;
  return type == Type::kFloat32 ? 1e-5 : type == Type::kBFloat16 ? 8e-3 : 1e-3;
}

}  // namespace

Server::Server(const Scenario& scenario)
    : model(scenario), plugin(rig, gpt_attention(), model.fields), requests_(scenario.prompts.size()) {
  add_constants();
  add_pools();
  for (std::size_t r = 0; r < requests_.size(); ++r) {
    if (model.cross) requests_[r].encoder = random_rows(kEncoderLengths[r], 2 * model.kv_heads * model.dim);
    requests_[r].beams = {model.encode(requests_[r].encoder)};
  }
}

void Server::serve() {
  for (Named inputs; !(inputs = next_inputs()).empty() && !testing::Test::HasFailure();) {
    const bool binds = !paged_ && scenario_.aliases;
    const Buffer past = rig.copy(linear_);
    const std::vector<Buffer> outputs = plugin.enqueue(inputs, binds ? Named{{"present_key_value", linear_}} : Named{});
    EXPECT_TRUE(binds || same_bits(linear_, past));
    check(outputs);
  }
}

Buffers Server::buffers_for(const Named& inputs) {
  Buffers buffers;
  for (const Port& port : plugin.layer().inputs()) buffers.inputs.emplace_back(inputs.at(port.name)).name = port.name;
  buffers.outputs = plugin.layer().outputs_for(buffers.inputs);
  for (Buffer& output : buffers.outputs) output.data = rig.blank(output.type, output.shape).data;
  return buffers;
}

void Server::add_constants() {
  const auto scalar = [&](double value) { return rig.listed(Type::kFloat32, {1}, {value}); };
  constants_ = {
      {"host_max_attention_window_sizes", rig.ints({1, double(scenario_.window), 2})},
      {"host_sink_token_length", rig.ints({double(scenario_.sink_tokens)})},
      {"kv_orig_quant_scale", scalar(1 / model.cache_scale)},
      {"kv_quant_orig_scale", scalar(model.cache_scale)},
      {"attention_output_orig_quant_scale", scalar(kFp8Scale)},
      {"attention_output_sf_scale", scalar(kFp4Scale)},
      {"cross_kv_length", rig.blank(Type::kInt32, {kLongestEncoder})},
      {"host_runtime_perf_knobs", rig.blank(Type::kInt64, {16})},
      {"host_context_progress", rig.listed(Type::kInt64, {1}, {0})},
      {"skip_attn", rig.listed(Type::kBool, {1}, {0})},
      {"qkv_bias", tabulate(rig, model.type, {model.width}, Model::bias)},
      {"logn_scaling", tabulate(rig, Type::kFloat32, {1, 128}, Model::logn)},
      {"alibi_slopes", tabulate(rig, model.type, {1, model.heads, 1, 1}, [&](int h) { return model.slope(h); })}};
  for (const bool long_rope : {false, true}) {
    const std::string prefix = long_rope ? "long_rope_" : "";
    const auto frequency = [&](int pair) { return model.frequency(pair % model.pairs, long_rope); };
    constants_[prefix + "rotary_inv_freq"] = tabulate(rig, Type::kFloat32, {model.pairs}, frequency);
    constants_[prefix + "rotary_cos_sin"] =
        tabulate(rig, Type::kFloat32, {1, scenario_.table_rows * 2 * model.pairs}, [&](int i) {
          const int position = i / 2 / model.pairs;
          return model.magnitude(long_rope) * turn(position * frequency(i / 2), i);
        });
  }
  if (model.field("position_embedding_type") != kRelative) return;
  const bool buckets = model.field("max_distance") > 0;
  const int columns = buckets ? Model::kBuckets : scenario_.capacity, rows = buckets ? 1 : columns;
  constants_["relative_attention_bias"] =
      tabulate(rig, model.type, buckets ? Shape{model.heads, columns} : Shape{model.heads, rows, columns},
               [&](int i) { return Model::relative_bias(i / columns / rows, i / columns % rows, i % columns); });
}

void Server::add_pools() {
  const int requests = int(requests_.size()), pages = paged_ ? requests * scenario_.beams * blocks_ : 0;
  linear_ = rig.blank(model.cache_type, {paged_ ? 0 : requests, 2, own_kv_heads_, scenario_.capacity, model.dim});
  for (Buffer& pool : pools_)
    pool = rig.blank(model.cache_type, {pages, kLayersInPool, 2, own_kv_heads_, block_size_, model.dim});
  const auto address = [&](const Buffer& pool) { return double(rig.address_of(pool.data)); };
  constants_["host_kv_cache_pool_pointers"] =
      rig.listed(Type::kInt64, {2, 2}, {0, 0, address(pools_[0]), scenario_.offloads ? address(pools_[1]) : 0});
  constants_["host_kv_cache_pool_mapping"] = rig.listed(Type::kInt32, {3, 2}, {0, 0, kPool, kLayerInPool, kPool, 0});
}

std::vector<Values> Server::random_rows(int count, int width) {
  std::normal_distribution<double> normal;
  std::vector<Values> rows(count, Values(width));
  for (Values& row : rows) std::ranges::generate(row, [&] { return rounded(model.type, normal(generator_)); });
  return rows;
}

void Server::add_prefill(int request, int chunk) {
  const int prompt = scenario_.prompts[request], chunks = scenario_.chunks;
  steps_.push_back({.request = request,
                    .prefill = true,
                    .rows = random_rows(prompt * (chunk + 1) / chunks - prompt * chunk / chunks, model.width)});
}

// Each beam continues one at random. Every third enqueue has no drafts.
void Server::add_decode(int request, int round) {
  const std::vector<std::vector<Token>> earlier = std::exchange(requests_[request].beams, {});
  for (int beam = 0; beam < scenario_.beams; ++beam) {
    requests_[request].beams.push_back(earlier[generator_() % earlier.size()]);
    Step step{.request = request, .beam = beam};
    if (scenario_.draft_length > 1 && time_ % 3 != 0) {
      const bool varies = model.field("spec_decoding_is_generation_length_variable") != 0;
      step.parents = {-1};
      const int tokens =
          varies ? scenario_.draft_length - (3 * request + round) % scenario_.draft_length : scenario_.draft_length;
      for (int token = 1; token < tokens; ++token) step.parents.push_back(int(generator_() % token));
    }
    step.rows = random_rows(std::max(int(step.parents.size()), 1), model.width);
    steps_.push_back(step);
  }
}

void Server::plan_steps() {
  steps_.clear();
  const auto age = [&](int request) { return time_ - (scenario_.staggered ? request : 0); };
  for (int r = 0; r < std::ssize(requests_); ++r) {
    if (0 <= age(r) && age(r) < scenario_.chunks) add_prefill(r, age(r));
  }
  prefills_ = int(steps_.size());
  for (int r = 0; r < std::ssize(requests_); ++r) {
    if (const int round = age(r) - scenario_.chunks; 0 <= round && round < scenario_.decodes) add_decode(r, round);
  }
  ++time_;

  longest_step_ = 0;
  int longest_prompt[2] = {};
  for (const Step& step : steps_) {
    longest_step_ = std::max(longest_step_, step.parents.empty() ? step.size() : scenario_.draft_length);
    longest_prompt[step.prefill] =
        std::max(longest_prompt[step.prefill], step.prefill ? step.size() : scenario_.prompts[step.request]);
  }
  for (Step& step : steps_) {
    step.long_rope = model.field("position_embedding_type") == kLongRope &&
                     (packed_ ? longest_prompt[step.prefill] : longest_step_) >
                         model.field("rotary_embedding_original_max_positions");
  }
}

Named Server::next_inputs() {
  plan_steps();
  if (steps_.empty()) return {};
  Named inputs = constants_;
  add_tokens(inputs);
  add_lengths(inputs);
  add_cache(inputs);
  add_masks(inputs);
  add_drafts(inputs);
  add_encoder(inputs);
  add_mrope(inputs);
  return inputs;
}

// Each rank of a cp_group takes a run of every prompt, and one of the sequences in decode.
void Server::add_tokens(Named& inputs) {
  rows_.clear();
  const auto take_share = [&](std::vector<Row> all) {
    const int share = round_up(int(all.size()), ranks_) / ranks_;
    all.resize(std::size_t(share) * ranks_);
    rows_.insert(rows_.end(), all.begin() + rank_ * share, all.begin() + (rank_ + 1) * share);
  };
  std::vector<Row> launcher;
  for (int s = 0; s < std::ssize(steps_); ++s) {
    for (int i = 0; i < (packed_ ? steps_[s].size() : longest_step_); ++i)
      launcher.push_back({i < steps_[s].size() ? s : -1, i});
    if (s < prefills_) take_share(std::exchange(launcher, {}));
  }
  take_share(launcher);

  const auto columns = [&](int first, int count) {
    const Shape shape = packed_ ? Shape{std::ssize(rows_), count} : Shape{std::ssize(steps_), longest_step_, count};
    return tabulate(rig, model.type, shape, [&](int i) {
      const Row row = rows_[i / count];
      return row.step < 0 ? kNaN : steps_[row.step].rows[row.token][first + i % count];
    });
  };
  const int q_width = model.heads * model.dim, kv_width = model.kv_heads * model.dim;
  inputs["qkv"] = columns(0, model.field("unfuse_qkv_gemm") != 0 ? q_width : model.width);
  inputs["k"] = columns(q_width, kv_width);
  inputs["v"] = columns(q_width + kv_width, kv_width);
}

void Server::add_lengths(Named& inputs) {
  Values lengths, past, context, types;
  for (const Step& step : steps_) {
    const int before = requests_[step.request].length;
    lengths.push_back(before + step.size());
    past.push_back(step.prefill ? lengths.back() : before);
    context.push_back(step.prefill ? step.size() : scenario_.prompts[step.request]);
    types.push_back(step.prefill ? 0 : 1);
  }
  inputs["sequence_length"] = rig.ints(lengths);
  inputs["host_past_key_value_lengths"] = rig.ints(past);
  inputs["context_lengths"] = inputs["host_context_lengths"] = rig.ints(context);
  inputs["host_request_types"] = rig.ints(types);
}

// Pages are handed out backwards, and a block's offset counts K and V blocks of all layers.
int Server::block_of(int request, int beam, int half, int block) const {
  const int page = int(pools_[0].shape[0]) - 1 - ((request * scenario_.beams + beam) * blocks_ + block);
  return (scenario_.offloads && block % 2 == 1 ? std::numeric_limits<int>::min() : 0) + 2 * kLayersInPool * page + half;
}

void Server::add_cache(Named& inputs) {
  const int sequences = int(steps_.size()), beams = scenario_.beams, sinks = scenario_.sink_tokens;
  inputs["kv_cache_block_offsets"] = inputs["host_kv_cache_block_offsets"] =
      tabulate(rig, Type::kInt32, {2, sequences, 2, blocks_}, [&](int i) {
        const int row = i / blocks_ / 2;
        const Step& step = steps_[row % sequences];
        return row / sequences == kPool ? block_of(step.request, step.beam, i / blocks_ % 2, i % blocks_) : -1;
      });

  if (!paged_ && sequences > linear_.shape[0]) {  // only beam 0 gets the prompt
    const Buffer prompts =
        std::exchange(linear_, rig.blank(linear_.type, {sequences, 2, own_kv_heads_, scenario_.capacity, model.dim}));
    const std::size_t bytes = prompts.bytes() / requests_.size();
    for (std::size_t r = 0; r < requests_.size(); ++r) {
      std::memcpy(static_cast<char*>(linear_.data) + r * beams * bytes, static_cast<char*>(prompts.data) + r * bytes,
                  bytes);
    }
  }
  inputs["past_key_value"] = linear_;

  // The entries of a prompt name a beam that does not have it.
  const int slots = scenario_.indirection_slots > 0 ? scenario_.indirection_slots : scenario_.capacity;
  const int requests = std::max((sequences - prefills_) / beams, 1);
  Values indirection(std::size_t(requests) * beams * slots, beams - 1);
  for (int s = prefills_; s < sequences && !model.cross; ++s) {
    const std::vector<Token>& tokens = requests_[steps_[s].request].beams[steps_[s].beam];
    for (int j = scenario_.prompts[steps_[s].request]; j < std::ssize(tokens); ++j) {
      indirection[(s - prefills_) * slots + (j < sinks ? j : sinks + (j - sinks) % (slots - sinks))] = tokens[j].beam;
    }
  }
  inputs["cache_indirection"] = rig.listed(Type::kInt32, {requests, beams, slots}, indirection);
}

// Whichever of the two masks a phase must not read hides everything.
void Server::add_masks(Named& inputs) {
  if (model.field("mask_type") != kCustom) return;
  const bool prefill_reads_bools = model.field("context_fmha_type") == 0 && model.field("has_full_attention_mask") != 0;
  int keys = model.cross ? kLongestEncoder : 0;
  for (const Step& step : steps_) keys = std::max(keys, model.cross ? 0 : requests_[step.request].length + step.size());
  const auto shows = [&](const Step& step, int token, int key) {
    return Model::custom_mask(step.request, requests_[step.request].length + token, key);
  };
  inputs["attention_mask"] = tabulate(rig, Type::kBool, {std::ssize(rows_), keys}, [&](int i) {
    const Row row = rows_[i / keys];
    return row.step >= 0 && (row.step >= prefills_ || prefill_reads_bools) &&
           shows(steps_[row.step], row.token, i % keys);
  });

  const int tiles = round_up(keys, 256) / 64;
  std::vector<std::uint32_t> words;
  for (int s = 0; s < prefills_ && !prefill_reads_bools; ++s) {
    const int first_row = int(words.size()) / (2 * tiles);
    words.resize(words.size() + std::size_t(round_up(steps_[s].size(), 128)) * 2 * tiles);
    for (int i = 0; i < steps_[s].size(); ++i) {
      for (int r = first_row + i, j = 0; j < keys; ++j) {
        words[128 * (r / 64 * tiles + j / 64) + 32 * (r % 64 / 16) + 4 * (r % 8) + j % 8 / 2] |=
            std::uint32_t(shows(steps_[s], i, j)) << (4 * (j % 64 / 8) + 2 * (r % 16 / 8) + j % 2);
      }
    }
  }
  const Shape shape = words.empty() ? Shape{1, 1} : Shape{std::ssize(words) / (2 * tiles), 2 * tiles};
  inputs["attention_packed_mask"] =
      tabulate(rig, Type::kInt32, shape, [&](int i) { return words.empty() ? 0 : int(words[i]); });
}

void Server::add_drafts(Named& inputs) {
  const int most = scenario_.draft_length, words = round_up(most, 32) / 32;
  Values lengths, depths, mask;
  for (const Step& step : steps_) {
    if (step.parents.empty()) continue;
    lengths.push_back(step.size());
    for (int i = 0; i < most; ++i) depths.push_back(i < step.size() ? step.depth(i) : -1);
    for (int word = 0; word < (packed_ ? step.size() : most) * words; ++word) {
      std::uint32_t bits = 0;
      for (int i = word / words, bit = 0; bit < 32 && i < step.size(); ++bit) {
        bits |= std::uint32_t(step.descends(i, word % words * 32 + bit)) << bit;
      }
      mask.push_back(int(bits));
    }
  }
  inputs["spec_decoding_use"] = rig.ints({lengths.empty() ? 0.0 : 1.0});
  inputs["spec_decoding_generation_lengths"] = rig.ints(lengths);
  inputs["spec_decoding_position_offsets"] = rig.listed(Type::kInt32, {std::ssize(lengths), most}, depths);
  inputs["spec_decoding_packed_mask"] = rig.listed(Type::kInt32, {std::ssize(mask) / words, words}, mask);
}

// After a request's first chunk its rows hold NaN.
void Server::add_encoder(Named& inputs) {
  const int width = 2 * model.kv_heads * model.dim;
  Values lengths, values;
  for (const Step& step : steps_) {
    const Request& request = requests_[step.request];
    const std::size_t end = values.size() + (packed_ ? request.encoder.size() : kLongestEncoder) * width;
    lengths.push_back(double(request.encoder.size()));
    if (!step.prefill || !model.cross) continue;
    for (const Values& row : request.encoder) {
      if (request.length == 0) values.insert(values.end(), row.begin(), row.end());
    }
    values.resize(end, kNaN);
  }
  const std::int64_t rows = std::ssize(values) / width;
  inputs["encoder_input_lengths"] = rig.ints(lengths);
  inputs["cross_kv"] = rig.listed(
      model.type, packed_ ? Shape{rows, width} : Shape{rows / kLongestEncoder, kLongestEncoder, width}, values);
}

void Server::add_mrope(Named& inputs) {
  const int values = scenario_.capacity * 2 * model.pairs, decodes = (int(steps_.size()) - prefills_) / scenario_.beams;
  inputs["mrope_rotary_cos_sin"] = tabulate(rig, Type::kFloat32, {prefills_, values}, [&](int i) {
    return turn(model.prompt_angle(steps_[i / values].request, i % values / 2 / model.pairs, i / 2 % model.pairs), i);
  });
  inputs["mrope_position_deltas"] = tabulate(rig, Type::kInt32, {decodes, 1}, [&](int i) {
    return Model::delta(steps_[prefills_ + i * scenario_.beams].request);
  });
}

// Of the first channel of the first head. Heads lie a block, or a whole linear cache, apart.
Server::Place Server::place_of(int request, int beam, int half, int index) const {
  const int sinks = scenario_.sink_tokens, start = paged_ ? round_up(sinks, block_size_) : sinks;
  const int slot = index < sinks ? index : start + (index - sinks) % (scenario_.capacity - start);
  if (!paged_) {
    const int row = linear_.shape[0] > std::ssize(requests_) ? request * scenario_.beams + beam : request;
    return {linear_.view({linear_.elements()}),
            ((2 * row + half) * own_kv_heads_ * scenario_.capacity + slot) * model.dim};
  }
  const int offset = block_of(request, beam, half, slot / block_size_);
  const Buffer& pool = pools_[offset < 0 ? 1 : 0];
  const int block = 2 * kLayerInPool + (offset & std::numeric_limits<int>::max());
  return {pool.view({pool.elements()}), (block * own_kv_heads_ * block_size_ + slot % block_size_) * model.dim};
}

void Server::check_cache(const Step& step) const {
  const std::vector<Token>& tokens = requests_[step.request].beams[step.beam];
  const int keys = int(tokens.size()), channels = own_kv_heads_ * model.dim, sinks = scenario_.sink_tokens;
  const int first_channel = rank_ * model.kv_heads / ranks_ * model.dim,
            head = (paged_ ? block_size_ : scenario_.capacity) * model.dim;
  for (int j = 0; j < keys; ++j) {
    if (j >= sinks && j < keys - (scenario_.window - sinks)) continue;
    for (const int half : {0, 1}) {
      const Place place = place_of(step.request, model.cross ? step.beam : tokens[j].beam, half, j);
      Values found(channels), expected(channels);
      for (int c = 0; c < channels; ++c) {
        found[c] = model.cache_scale *
                   reference::load(place.memory, {0, 0, 0, place.first + c / model.dim * head + c % model.dim});
        expected[c] = (half == 0 ? tokens[j].k : tokens[j].v)[first_channel + c];
      }
      ASSERT_LE(relative_error(found, expected), tolerance_of(model.type))
          << "in the cache, at token " << j << ", half " << half;
    }
  }
}

Values Server::output_row(const std::vector<Buffer>& outputs, int row) const {
  const Buffer& out = outputs[0];
  const int width = model.heads * model.dim;
  const double scale = model.field("use_fp8_context_fmha") * model.field("context_fmha_type") != 0 ? kFp8Scale : 1;
  Values values(width);
  for (int c = 0; c < width; ++c) {
    if (out.type != Type::kFloat4) {
      values[c] = reference::load(out.view({width}, row * width), {0, 0, 0, c}) / scale;
      continue;
    }
    constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const int code = static_cast<const std::uint8_t*>(out.data)[(row * width + c) / 2] >> (c % 2 * 4), group = c / 16;
    const int byte = 512 * (row / 128 * round_up(width / 16, 4) / 4 + group / 4) + 16 * (row % 32) +
                     4 * (row % 128 / 32) + group % 4;
    values[c] = ((code & 8) != 0 ? -1 : 1) * kMagnitudes[code & 7] * reference::load(outputs[1].view({1}, byte), {}) /
                kFp4Scale / scale;
  }
  return values;
}

// Of a tree, the root is accepted.
void Server::skip() {
  for (const Step& step : steps_) {
    if (step.beam == 0) requests_[step.request].length += step.prefill ? step.size() : 1;
  }
}

void Server::check(const std::vector<Buffer>& outputs) {
  SCOPED_TRACE(testing::Message() << "enqueue " << time_ << " on rank " << rank_);
  const bool cached = model.field("use_cache") != 0;
  if (cached && !paged_) linear_ = outputs.back();
  std::vector<std::vector<Values>> expected;
  for (const Step& step : steps_) {
    Request& request = requests_[step.request];
    expected.push_back(model.attend(step, request.length, request.beams[step.beam]));
    if (cached) check_cache(step);
    if (!step.parents.empty() && !model.cross) request.beams[step.beam].resize(request.length + 1);
  }
  skip();
  const bool fp8 = model.field("use_fp8_context_fmha") * model.field("context_fmha_type") != 0;
  EXPECT_EQ(outputs[0].type, model.field("fuse_fp4_quant") != 0 ? Type::kFloat4 : fp8 ? Type::kFloat8 : model.type);
  for (int r = 0; r < std::ssize(rows_); ++r) {
    const auto [step, token] = rows_[r];
    const Values wanted = step < 0 ? Values(std::size_t(model.heads) * model.dim) : expected[step][token];
    ASSERT_LE(relative_error(output_row(outputs, r), wanted), tolerance_of(outputs[0].type, fp8 && step < prefills_))
        << "in row " << r << ", which is token " << token << " of sequence " << step;
  }
}

}  // namespace foveal::trt::model
