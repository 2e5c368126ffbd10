#include "gpt_model.h"

#include <algorithm>
#include <bit>
#include <sstream>

namespace foveal::trt::model {

Fields fields_with(const std::string& changes) {
  std::istringstream pairs(changes + R"(
      layer_idx 1  num_heads 4  num_kv_heads 2  num_kv_heads_origin 2  head_size 32  unidirectional 1  type_id 1
      q_scaling 1  attn_logit_softcapping_scale 0  vision_start -1  vision_length -1  max_distance 0
      position_embedding_type 0  rotary_embedding_dim 0  rotary_embedding_base 10000  rotary_embedding_scale_type 0
      rotary_embedding_scale 1  rotary_embedding_short_m_scale 1  rotary_embedding_long_m_scale 1
      rotary_embedding_max_positions 1024  rotary_embedding_original_max_positions 1024  use_logn_scaling 0
      tp_size 1  tp_rank 0  cp_size 1  cp_rank 0  unfuse_qkv_gemm 0  qkv_bias_enabled 0
      remove_input_padding 1  max_context_length 1024  do_cross_attention 0  skip_attn 0
      mask_type 1  has_full_attention_mask 0  block_sparse_block_size 4  block_sparse_homo_head_pattern 0
      block_sparse_num_local_blocks 2  block_sparse_vertical_stride 9
      use_cache 1  paged_kv_cache 1  tokens_per_block 8  kv_cache_quant_mode 0  pos_shift_enabled 0
      context_fmha_type 1  dense_context_fmha 0  use_paged_context_fmha 1  use_fp8_context_fmha 0  fuse_fp4_quant 0
      is_spec_decoding_enabled 0  spec_decoding_is_generation_length_variable 0  spec_decoding_max_generation_length 0
      is_mla_enabled 0  q_lora_rank 0  kv_lora_rank 0  qk_nope_head_dim 0  qk_rope_head_dim 0  v_head_dim 0)");
  Fields fields;
  double value = 0;
  for (std::string name; pairs >> name >> value;) fields.insert({name, {value}});
  for (int rank = 0; rank < fields["cp_size"][0]; ++rank) fields["cp_group"].push_back(4 + rank);
  return fields;
}

double rounded(Type type, double value) {
  float memory = 0;
  const Tensor number = contiguous(&memory, Buffer{.type = type}.dtype(), {1});
  reference::store(number, {}, value);
  return reference::load(number, {});
}

int Step::depth(int token) const { return parents.empty() ? token : token == 0 ? 0 : depth(parents[token]) + 1; }

bool Step::descends(int token, int from) const {
  return token == from || (token > 0 && descends(parents[token], from));
}

Model::Model(const Scenario& scenario) : scenario(scenario), fields(fields_with(scenario.changes)) {}

double Model::frequency(int pair, bool long_rope) const {
  return float(std::pow(10000, -double(pair) / pairs) / (long_rope ? 1.5 + pair : 1));
}

double Model::magnitude(bool long_rope) const {
  const int position = field("position_embedding_type");
  return long_rope ? 1.25 : position == kLongRope || position == kYarn ? 1.125 : 1;
}

double Model::prompt_angle(int request, int position, int pair) const {
  const int along_axis = position / (1 + pair % 3) + request;
  return along_axis * frequency(pair, false);
}

double Model::slope(int head) const {
  const unsigned all = heads * field("tp_size"), own = field("tp_rank") * heads + head, power = std::bit_floor(all);
  const double slope = std::exp2(own < power ? -8.0 * (own + 1) / power : -4.0 * (2 * (own - power) + 1) / power);
  return rounded(type, field("position_embedding_type") == kScaledAlibi ? slope / std::sqrt(dim) : slope);
}

Values Model::take(const Values& row, int first_head, int count, int first_bias_head) const {
  Values x(row.begin() + first_head * dim, row.begin() + (first_head + count) * dim);
  for (int c = 0; c < count * dim; ++c) x[c] += field("qkv_bias_enabled") * bias(first_bias_head * dim + c);
  return x;
}

// `length` is what dynamic scaling goes by.
Values Model::rotated(Values x, const Step& step, int position, int length) const {
  const int spec = field("position_embedding_type");
  const int start = field("vision_start"), count = field("vision_length"),
            trained = field("rotary_embedding_max_positions");
  if (start >= 0 && position > start) position = position <= start + count ? start + 1 : position - count + 1;
  if (spec == kMRope && !step.prefill) position += delta(step.request);
  const double factor = fields.at("rotary_embedding_scale")[0], m = magnitude(step.long_rope);
  for (int pair = 0; pair < pairs; ++pair) {
    double angle = position * frequency(pair, step.long_rope);
    if (spec == kMRope && step.prefill) angle = prompt_angle(step.request, position, pair);
    if (field("rotary_embedding_scale_type") == kDynamic && length > trained) {
      const double theta = 10000 * std::pow(factor * length / trained - factor + 1, pairs / (pairs - 1.0));
      angle = position * std::pow(theta, -double(pair) / pairs);
    }
    const double cos = m * std::cos(angle), sin = m * std::sin(angle);
    for (std::size_t head = 0; head < x.size(); head += dim) {
      double &a = x[head + (spec == kGptj ? 2 * pair : pair)],
             &b = x[head + (spec == kGptj ? 2 * pair + 1 : pair + pairs)];
      std::tie(a, b) = std::pair(a * cos - b * sin, b * cos + a * sin);
    }
  }
  return x;
}

Values Model::stored(Values x) const {
  for (double& value : x) value = rounded(cache_type, rounded(type, value) / cache_scale) * cache_scale;
  return x;
}

std::vector<Token> Model::encode(const std::vector<Values>& rows) const {
  std::vector<Token> tokens;
  tokens.reserve(rows.size());
  for (const Values& row : rows) {
    tokens.push_back({stored(take(row, 0, kv_heads, heads)), stored(take(row, kv_heads, kv_heads, heads + kv_heads))});
  }
  return tokens;
}

bool Model::sees(const Step& step, int before, int head, int query, int key) const {
  const int mask = field("mask_type"), length = before + step.size(), position = before + step.depth(query);
  const bool has_mask = mask == kCustom && (step.prefill || field("has_full_attention_mask") != 0);
  if (has_mask && !custom_mask(step.request, before + query, key)) return false;
  if (cross) return true;
  if (!step.parents.empty() && key >= before) return step.descends(query, key - before);

  const bool slides = (mask == kCausal || mask == kSlidingWindow) && field("dense_context_fmha") == 0;
  const int sinks = scenario.sink_tokens;
  if ((slides || !step.prefill) && key >= sinks && key <= position - (scenario.window - sinks)) return false;
  if (mask == kPadding || mask == kCustom) return true;
  if (mask == kBidirectional || mask == kGlm) return key < length - 1 || position == length - 1;
  if (mask != kBlockSparse) return key <= position;
  const int size = field("block_sparse_block_size"), stride = field("block_sparse_vertical_stride");
  const int head_step = field("block_sparse_homo_head_pattern") != 0 ? 0 : std::max(1, stride / heads);
  return key <= position && (position / size - key / size < field("block_sparse_num_local_blocks") ||
                             (key / size + head * head_step + 1) % stride == 0);
}

double Model::score_bias(int head, int query_position, int key_position) const {
  const int spec = field("position_embedding_type"), farthest = field("max_distance"), exact = kBuckets / 2;
  if (spec == kAlibi || spec == kScaledAlibi) return slope(head) * (key_position - query_position);
  if (spec != kRelative) return 0;
  if (farthest == 0) return relative_bias(head, query_position, key_position);
  const int distance = std::max(query_position - key_position, 0);
  if (distance < exact) return relative_bias(head, 0, distance);
  const double octaves = std::log(double(distance) / exact) / std::log(double(farthest) / exact);
  return relative_bias(head, 0, std::min(kBuckets - 1, exact + int((kBuckets - exact) * octaves)));
}

std::vector<Values> Model::attend(const Step& step, int before, std::vector<Token>& tokens) const {
  // Under a position shift, the tokens that have left the first query's window take no position.
  const bool shifts = field("pos_shift_enabled") != 0, dense = step.prefill && field("dense_context_fmha") != 0;
  const int gone = shifts && !dense ? std::max(before + 1 - scenario.window, 0) : 0;
  const auto position_of = [&](int index) {
    const int position = index < before || cross ? index : before + step.depth(index - before);
    return position < scenario.sink_tokens ? position : position - gone;
  };
  const int queries = step.size(), length = before + queries - gone - (step.prefill || !step.parents.empty() ? 0 : 1);

  Values q, k, v, mask;
  const auto append = [&](Values& to, const Values& x, double factor = 1) {
    for (const double value : x) to.push_back(rounded(type, value * factor));
  };
  for (int i = 0; i < queries; ++i) {
    const int position = position_of(before + i);
    append(q, rotated(take(step.rows[i], 0, heads, 0), step, position, length),
           field("use_logn_scaling") != 0 ? logn(position) : 1);
    if (cross) continue;
    const Values key = take(step.rows[i], heads, kv_heads, heads);
    tokens.push_back({stored(shifts ? key : rotated(key, step, position, length)),
                      stored(take(step.rows[i], heads + kv_heads, kv_heads, heads + kv_heads)), step.beam});
  }
  const int keys = int(tokens.size());
  for (int j = 0; j < keys; ++j) {
    append(k, shifts ? rotated(tokens[j].k, step, position_of(j), length) : tokens[j].k);
    append(v, tokens[j].v);
  }
  for (int head = 0; head < heads; ++head) {
    for (int i = 0; i < queries; ++i) {
      for (int j = 0; j < keys; ++j) {
        mask.push_back(sees(step, before, head, i, j) ? score_bias(head, position_of(before + i), position_of(j))
                                                      : -test::kInf);
      }
    }
  }

  Values out(q.size());
  const auto view = [&](Values& x, int rows, int count) {
    return contiguous(x.data(), DType::kFloat64, {1, rows, count, dim});
  };
  attention({view(q, queries, heads), view(k, keys, kv_heads), view(v, keys, kv_heads), view(out, queries, heads)},
            {.mask = {.dense = contiguous(mask.data(), DType::kFloat64, {heads, queries, keys})},
             .score = {.scale = 1 / (fields.at("q_scaling")[0] * std::sqrt(dim)),
                       .softcap = fields.at("attn_logit_softcapping_scale")[0]}},
            {.backend = Backend::kReference});
  std::vector<Values> rows;
  for (auto row = out.begin(); row != out.end(); row += heads * dim) rows.emplace_back(row, row + heads * dim);
  return rows;
}

}  // namespace foveal::trt::model
