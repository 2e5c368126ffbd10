// The workspace that GPTAttention asks for. It holds a whole batch with no earlier tokens, or else any one request
// whatever the host says of windows and lengths. So a batch that does not fit can be halved until its parts do.
// It never shrinks when a shape grows, since an enqueue knows only what its own shapes would ask for.
#include "gpt/call.h"
#include "gpt/plugin.h"
#include "gpt/ulysses.h"

namespace foveal::trt::gpt {
namespace {

// Packed drafts of variable length cannot be halved, since only the device knows their rows. They get this much for
// copies of a cache that wraps around.
constexpr Size kBytesForWrappedDrafts = 512 << 20;

struct Sizes {
  Size sequences, rows;  // of all ranks
  Size longest_prompt, draft_length;
};

// A profile bounds each input on its own, and an input that a phase does not read may have any shape. Views of null
// data may have any size, so this mends only the shapes that a call takes as they are.
Buffers consistent(const Batch& given, const Sizes& sizes) {
  const Settings& s = given.settings;
  Buffers buffers = given.buffers;
  for (Buffer& input : buffers.inputs) {
    const std::string_view name = input.name;
    if (name == kQkv || name == kK || name == kV)
      input.shape = {kMostTokens, input.rank() > 0 ? input.shape.back() : 0};
    if (name == kCrossKv) {
      const Size tokens = buffers.input(kLongestEncoder).shape[0], width = Size{2} * s.kv_heads * s.head_size;
      const Size rows = s.packed && input.rank() > 0 ? max(input.shape[0], tokens) : tokens;
      input.shape = s.packed ? Shape{rows, width} : Shape{sizes.sequences, rows, width};
    }
    if (name == kPackedMask) input.shape = {round_up<Size>(sizes.longest_prompt, kMaskRows), kMostTokens / 32};
    if (name == kDraftMask) input.shape = {1, ceil_div<Size>(sizes.draft_length, 32)};
    if (name == kIndirection) input.shape = {1, 1, given.capacity + 1};  // unlike the cache, which costs more
    if (name == kMRopeTables) input.shape = {1, s.rope_dim};
  }
  return buffers;
}

class WorstCases {
 public:
  WorstCases(const Batch& batch, const Sizes& sizes, const Launcher& launcher)
      : batch_(batch), sizes_(sizes), launcher_(launcher) {}

  void prefill() {
    Part part{.prefill = true,
              .count = sizes_.sequences,
              .tokens = sizes_.rows,
              .shard = sizes_.rows / s_.cp_size,
              .max_q_len = sizes_.longest_prompt,
              .ragged = s_.packed,
              .later_chunks = s_.cached};
    start(part);
    if (!s_.packed) take(part, History::kNone);
    part.first = sizes_.sequences - 1;
    take_one_request(part, 1);
  }

  void decode(Size beams) {
    const Size count = min(sizes_.sequences, sizes_.rows);
    const Part part{.count = count, .tokens = count, .shard = ceil_div<Size>(count, s_.cp_size), .max_q_len = 1};
    start(part);
    take(part, History::kNone);
    batch_.beam_width = beams;
    take_one_request(part, beams);
    batch_.beam_width = 1;
  }

  void drafts() {
    Part part{.count = sizes_.sequences, .max_q_len = sizes_.draft_length, .ragged = s_.packed, .drafts = true};
    part.tokens = s_.packed ? min(part.count * part.max_q_len, sizes_.rows) : part.count * part.max_q_len;
    start(part);
    take_one_request(part, 1);
    if (s_.packed && s_.variable_drafts) {
      take(part, History::kAny);
      const Size head_bytes = round_up<Size>(bytes_of(s_.type, s_.head_size), 16);
      const Size keys = part.tokens + part.count * batch_.capacity;
      phase_launcher_.scratch(DType::kInt8, {min(2 * keys * s_.kv_heads * head_bytes, kBytesForWrappedDrafts)});
    }
    take(part, History::kNone);
  }

 private:
  enum class History { kNone, kAny, kWrapped };

  void start(const Part& phase) {
    phase_launcher_ = launcher_;
    tokens_ = s_.cp_size > 1 ? Ulysses(batch_, phase, phase_launcher_).tokens() : tokens_of(batch_);
  }

  void take(Part part, History history) {
    batch_.window = history == History::kWrapped ? max<Size>(batch_.capacity, 1) : kMostTokens;
    part.longest = s_.cached ? kMostTokens : part.max_q_len;  // beyond the cache, and beyond RoPE's table
    part.max_kv_len = history == History::kNone ? part.max_q_len : batch_.capacity + 2 * part.max_q_len;
    if (s_.cross) part.max_kv_len = batch_[kLongestEncoder].shape[0];
    attend(batch_, part, tokens_, phase_launcher_);
  }

  void take_one_request(Part part, Size sequences) {
    part.count = sequences;
    part.tokens = sequences * part.max_q_len;
    take(part, s_.cached ? History::kAny : History::kNone);
    if (s_.cached && !s_.cross) take(part, History::kWrapped);
  }

  Batch batch_;
  const Settings& s_ = batch_.settings;
  Sizes sizes_;
  Launcher launcher_, phase_launcher_ = launcher_;
  Tensors tokens_{};
};

}  // namespace

void Plugin::size_workspace(const Buffers& largest, Launcher& launcher) const {
  const Batch given = measure_batch(s_, largest);
  const Shape &qkv = given[kQkv].shape, &depths = given[kDraftDepths].shape;
  const Size rows = s_.packed ? qkv[0] * s_.cp_size : qkv[0] * qkv[1];
  const Sizes sizes{.sequences = s_.packed ? given[kContextLengths].shape[0] : qkv[0],
                    .rows = rows,
                    .longest_prompt = s_.packed ? rows : qkv[1],
                    .draft_length = depths.size() == 2 && s_.cp_size == 1 ? depths[1] : 1};
  if (sizes.sequences == 0 || rows == 0) return;

  const Buffers buffers = consistent(given, sizes);
  WorstCases cases({s_, buffers, given.capacity}, sizes, launcher);
  cases.prefill();
  if (!s_.cached) return;
  cases.decode(s_.cp_size == 1 ? max<Size>(given.beam_width, 1) : 1);
  if (sizes.draft_length > 1) cases.drafts();
}

}  // namespace foveal::trt::gpt
