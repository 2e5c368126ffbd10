// What a GPTAttention layer must compute, written from TensorRT-LLM's definitions and sharing nothing with the plugin.
// The model has no cache: it keeps a list of tokens, and gives the reference backend plain tensors and a float mask.
#pragma once

#include "rig.h"

namespace foveal::trt::model {

using test::Values;

// The values of the fields.
enum Position { kLearned, kGptj, kNeox, kLongRope, kAlibi, kScaledAlibi, kRelative, kChatGlm, kYarn, kMRope };
enum MaskType { kPadding, kCausal, kSlidingWindow, kBidirectional, kGlm, kBlockSparse, kCustom };
constexpr int kDynamic = 2, kInt8Cache = 64, kFp8Cache = 128;

constexpr int kLayer = 1;  // of three

// All 58 fields: a packed, paged, causal layer of float16, but for the changes, which are pairs of a name and a value.
Fields fields_with(const std::string& changes);

// A layer, and the requests that it serves.
struct Scenario {
  const char* name = "";
  std::string changes{};
  std::vector<int> prompts{21, 5, 40};
  int chunks = 1, decodes = 3;  // enqueues for each request
  bool staggered = false;       // each request starts one enqueue after the last, so that phases mix

  int capacity = 64, window = 64, sink_tokens = 0;
  int beams = 1, indirection_slots = 0;  // by default the capacity
  int draft_length = 1;
  int table_rows = 128;   // of RoPE
  bool offloads = false;  // every other block is in the secondary pool
  bool aliases = true;    // a linear cache's input and output are one buffer
};

inline std::ostream& operator<<(std::ostream& out, const Scenario& scenario) { return out << scenario.name; }

const std::vector<Scenario>& scenarios();  // for every mode of a single rank

// A key and its value, each [Hkv, D], as the cache holds them.
struct Token {
  Values k, v;
  int beam = 0;  // that made it
};

// One sequence's new tokens in one enqueue.
struct Step {
  int request = 0, beam = 0;
  bool prefill = false;
  bool long_rope = false;
  std::vector<Values> rows{};  // of fused q, k and v
  std::vector<int> parents{};  // in a tree, of each token; -1 for the root

  int size() const { return int(rows.size()); }
  int depth(int token) const;
  bool descends(int token, int from) const;
};

class Model {
 public:
  explicit Model(const Scenario& scenario);

  const Scenario& scenario;
  const Fields fields;
  int field(const char* name) const { return int(fields.at(name)[0]); }
  const Type type = Type(field("type_id"));
  const Type cache_type = field("kv_cache_quant_mode") == kInt8Cache  ? Type::kInt8
                          : field("kv_cache_quant_mode") == kFp8Cache ? Type::kFloat8
                                                                      : type;
  const int heads = field("num_heads"), kv_heads = field("num_kv_heads"), dim = field("head_size");
  const int width = (heads + 2 * kv_heads) * dim, pairs = field("rotary_embedding_dim") / 2;
  const bool cross = field("do_cross_attention") != 0;

  // The layer's weights and tables. Each is exact in the type that the plugin takes it in.
  const double cache_scale = cache_type == type ? 1 : 1.0 / 32;
  double frequency(int pair, bool long_rope) const;
  double magnitude(bool long_rope) const;
  double prompt_angle(int request, int position, int pair) const;  // M-RoPE's
  static int delta(int request) { return request - 3; }
  double slope(int head) const;
  static double relative_bias(int head, int row, int column) {
    return (head * 5 + row * 3 + column * 7) % 16 / 8.0 - 1;
  }
  static double bias(int channel) { return channel % 7 / 4.0 - 0.75; }
  static double logn(int position) { return 1 + position / 64.0; }
  static bool custom_mask(int request, int query, int key) { return (request + query * 3 + key * key) % 5 < 3; }
  static constexpr int kBuckets = 8;

  // The encoder's rows, [2 Hkv D], as the cache holds them.
  std::vector<Token> encode(const std::vector<Values>& rows) const;

  // Appends the step's tokens, unless they attend to an encoder's, and returns a row of [H D] for each.
  // `before` counts the sequence's earlier queries.
  std::vector<Values> attend(const Step& step, int before, std::vector<Token>& tokens) const;

 private:
  Values take(const Values& row, int first_head, int count, int first_bias_head) const;
  Values rotated(Values x, const Step& step, int position, int length) const;
  Values stored(Values x) const;
  bool sees(const Step& step, int before, int head, int query, int key) const;
  double score_bias(int head, int query_position, int key_position) const;
};

double rounded(Type type, double value);

}  // namespace foveal::trt::model
