// What the shapes and the inputs in host memory say about one enqueue. Nothing else reads host memory.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "gpt/settings.h"

namespace foveal::trt::gpt {

// A sub-batch: adjacent sequences that are all in prefill or all in decode.
struct Part {
  bool prefill = false;
  Size first = 0, count = 0;
  Size first_of_phase = 0;           // inputs that list only the decode requests count from here
  Size first_token = 0, tokens = 0;  // rows of q, padding included
  Size shard = 0;                    // a phase's rows on each rank, which are fewer with a cp_size

  Size max_q_len = 0;
  Size longest = 0;     // what the host takes L to be at most, which decides whether the cache wraps or a table ends
  Size max_kv_len = 0;  // a bound that holds even if the host's past lengths leave out a prefill's new tokens

  bool ragged = false;        // rows are packed, and sequences differ in length
  bool drafts = false;        // of speculative decoding
  bool long_prompts = false;  // for LongRoPE
  bool later_chunks = false;  // some prompt may have been begun by an earlier enqueue
};

struct Pool {
  Size index = 0;
  void *primary = nullptr, *secondary = nullptr;  // where this layer's blocks start
};

struct Batch {
  const Settings& settings;
  const Buffers& buffers;

  Size capacity = 0;  // a sequence's slots in the cache
  Size beam_width = 1;
  Size window = 0, sink_tokens = 0;
  Pool pool{};
  std::span<const int> prompt_lengths{};  // if tokens are packed
  std::vector<Part> phases{};             // prefill, then decode; only those with sequences

  const Buffer& operator[](std::string_view input) const { return buffers.input(input); }

  // The part's entries of an input that has one for each sequence.
  Tensor per_sequence(std::string_view input, const Part& part) const {
    return buffers.input(input).view({part.count}, part.first);
  }
};

// Only what the shapes say, which is all that workspace sizing knows.
Batch measure_batch(const Settings& settings, const Buffers& buffers);
Batch read_batch(const Settings& settings, const Buffers& buffers);

// Whether the host knows where a part can be cut, between two requests.
bool can_halve(const Batch& batch, const Part& part);
std::pair<Part, Part> halve(const Batch& batch, const Part& part);

// The first `count` values of an input in host memory.
template <class T>
std::span<const T> host_values(const Buffer& input, Size count);

}  // namespace foveal::trt::gpt
