#include "gpt/call.h"

#include <cmath>

#include "gpt/cache.h"
#include "gpt/kernels.h"
#include "gpt/rope.h"
#include "plugin/errors.h"

namespace foveal::trt::gpt {
namespace {

Size rows_of(const Buffer& tokens) { return tokens.shape[0] * (tokens.rank() == 3 ? tokens.shape[1] : 1); }
Size last_size(const Buffer& buffer) { return buffer.rank() > 0 ? buffer.shape.back() : 1; }

// [rows, heads, D] of a buffer whose rows hold heads side by side.
Tensor heads_of(const Buffer& buffer, Size first, Size count, Size dim) {
  return buffer.view({rows_of(buffer), count, dim}, {buffer.shape.back(), dim, 1}, first * dim);
}

// Cuts the first axis in two.
Tensor unflatten(Tensor tensor, Size outer, Size inner) {
  for (int axis = tensor.rank++; axis > 0; --axis) {
    tensor.shape[axis] = tensor.shape[axis - 1];
    tensor.strides[axis] = tensor.strides[axis - 1];
  }
  tensor.shape[0] = outer;
  tensor.shape[1] = inner;
  tensor.strides[0] *= inner;
  return tensor;
}

class Call {
 public:
  // Queues the kernels that its arguments need.
  Call(const Batch& batch, const Part& part, const Tensors& tokens, Launcher& launcher)
      : batch_(batch), part_(part), launcher_(launcher) {
    set_queries(tokens);
    s_.cross ? set_encoder_keys() : set_own_keys(tokens);
    set_mask();
    if (part_.drafts && !s_.cross) set_tree();
    set_inputs();
    set_score();
    set_quantization();
    if (s_.rotates()) options_.rope = rope_of(batch_, part_, rows_, options_.mask.tree.depths, launcher_);
    if (s_.cached) cache_ = cache_of(batch_, part_, launcher_);
  }

  bool fits() const { return launcher_.fits(tensors_, s_.cached ? &cache_ : nullptr, options_); }
  void attend() const { launcher_.attend(tensors_, s_.cached ? &cache_ : nullptr, options_); }

 private:
  // A tensor whose first axis is the part's rows, as the call takes it.
  Tensor by_sequence(const Tensor& rows) const {
    return part_.ragged ? rows : unflatten(rows, part_.count, part_.max_q_len);
  }
  Tensor own_rows(const Tensor& all) const { return by_sequence(slice(all, 0, part_.first_token, part_.tokens)); }

  // The entries of an input from the first sequence to the part's last, of which offsets are sums.
  Tensor up_to_last(std::string_view input) const { return batch_[input].view({part_.first + part_.count}); }

  Tensor prefix_sums(const Tensor& lengths) {
    const Tensor sums = launcher_.scratch(DType::kInt32, {lengths.shape[0] + 1});
    launcher_.for_each(sums.shape[0], PrefixSums{data_of<int>(sums), data_of<int>(lengths)});
    return sums;
  }

  void set_queries(const Tensors& tokens) {
    tensors_.q = own_rows(tokens.q);
    tensors_.out = own_rows(tokens.out);
    Tensor lengths;
    if (part_.prefill) lengths = batch_.per_sequence(kContextLengths, part_);
    if (part_.drafts && (part_.ragged || s_.variable_drafts)) {
      lengths = batch_[kDraftLengths].view({part_.count}, ordinal_);
    }
    Sequences& sequences = options_.sequences;
    if (part_.ragged) {
      sequences.q_offsets = prefix_sums(lengths);
    } else {
      sequences.q_lengths = lengths;
    }
    sequences.max_q_len = part_.max_q_len;
    rows_ = {data_of<int>(sequences.q_offsets), data_of<int>(sequences.q_lengths), int(part_.count),
             int(part_.max_q_len)};
  }

  void set_own_keys(const Tensors& tokens) {
    tensors_.k = own_rows(tokens.k);
    tensors_.v = own_rows(tokens.v);
    options_.sequences.max_kv_len = part_.max_kv_len;
    if (!s_.cached) options_.sequences.kv_lengths = options_.sequences.q_lengths;
  }

  void set_encoder_keys() {
    Sequences& sequences = options_.sequences;
    sequences.max_kv_len = part_.max_kv_len;
    if (!part_.prefill) return;
    const Buffer& encoded = batch_[kCrossKv];
    tensors_.k = heads_of(encoded, 0, s_.kv_heads, s_.head_size);
    tensors_.v = heads_of(encoded, s_.kv_heads, s_.kv_heads, s_.head_size);
    if (s_.packed) {
      sequences.kv_offsets = slice(prefix_sums(up_to_last(kEncoderLengths)), 0, part_.first, part_.count + 1);
    } else {
      for (Tensor* half : {&tensors_.k, &tensors_.v}) {
        *half = slice(unflatten(*half, encoded.shape[0], encoded.shape[1]), 0, part_.first, part_.count);
      }
      sequences.kv_lengths = batch_.per_sequence(kEncoderLengths, part_);
    }
    if (part_.later_chunks) append_only_in_first_chunks();
  }

  // Offsets cannot skip rows, so a packed part has a single sequence here.
  void append_only_in_first_chunks() {
    Sequences& sequences = options_.sequences;
    const Tensor spans = launcher_.scratch(DType::kInt32, {2 * part_.count});
    launcher_.for_each(part_.count,
                       EncoderSpans{.spans = data_of<int>(spans),
                                    .starts = data_of<int>(sequences.kv_offsets),
                                    .encoder_lengths = data_of<int>(batch_.per_sequence(kEncoderLengths, part_)),
                                    .lengths = data_of<int>(batch_.per_sequence(kLengths, part_)),
                                    .chunk_lengths = data_of<int>(batch_.per_sequence(kContextLengths, part_))});
    if (s_.packed) {
      sequences.kv_offsets = spans;
    } else {
      sequences.kv_lengths = slice(spans, 0, 1, 2 * part_.count - 1);
      sequences.kv_lengths.shape[0] = part_.count;
      sequences.kv_lengths.strides[0] = 2;
    }
  }

  void set_mask() {
    Mask& mask = options_.mask;
    const bool unordered = s_.cross || s_.mask == MaskType::kPadding || s_.has_custom_mask();
    mask.causal = unordered ? Causal::kNone : Causal::kBottomRight;
    if (unordered && !s_.cross && part_.prefill) options_.sequences.kv_lengths = options_.sequences.q_lengths;
    if (has_window(batch_, part_)) mask.window.left = batch_.window - 1;
    if (mask.window.left || ring_start(batch_, part_)) mask.sink_tokens = batch_.sink_tokens;

    if (s_.has_bool_mask() && (!part_.prefill || s_.fused_prefill == 0)) {
      set_bool_mask();
    } else if (s_.has_custom_mask() && part_.prefill) {
      set_packed_mask();
    } else if (s_.mask == MaskType::kBlockSparse) {
      const Size head_step = s_.heads_share_blocks ? 0 : max<Size>(s_.vertical_stride / s_.own_heads(), 1);
      mask.block_sparse = {s_.block_size, s_.local_blocks, s_.vertical_stride, head_step};
    } else if ((s_.mask == MaskType::kBidirectional || s_.mask == MaskType::kGlm) && part_.prefill && !s_.cross) {
      mask.prefix_lengths = launcher_.scratch(DType::kInt32, {part_.count});
      launcher_.copy(mask.prefix_lengths, batch_.per_sequence(s_.cached ? kLengths : kContextLengths, part_), -1);
    }
  }

  void set_packed_mask() {
    const Buffer& words = batch_[kPackedMask];
    if (words.rank() != 2 || words.shape[0] % kMaskRows != 0 || words.shape[1] % (kMaskKeys / 32) != 0) {
      refuse(kPackedMask, " has shape ", shape_text(words.view()), "; its sizes must be multiples of [", kMaskRows,
             ", ", kMaskKeys / 32, "]");
    }
    const Tensor lengths = up_to_last(kContextLengths),
                 first_rows = launcher_.scratch(DType::kInt32, {lengths.shape[0]});
    launcher_.for_each(lengths.shape[0],
                       PrefixSums{data_of<int>(first_rows), data_of<int>(lengths), kMaskRows, kMaskRows});
    options_.mask.bit_mask = {words.view(), BitMask::Layout::kTensorRtLlm,
                              slice(first_rows, 0, part_.first, part_.count)};
  }

  void set_bool_mask() {
    const Size keys = last_size(batch_[kBoolMask]);
    const Tensor given = batch_[kBoolMask].view({part_.tokens, 1, keys}, part_.first_token * keys);
    if (!part_.ragged) {
      options_.mask.dense = permute(by_sequence(given), {0, 2, 1, 3});
      return;
    }
    const Size rows = round_up<Size>(part_.tokens, kMaskRows), words = round_up<Size>(keys, kMaskKeys) / 32;
    const Tensor bits = launcher_.scratch(DType::kInt32, {rows, words});
    launcher_.for_each(rows * words, MaskBits{data_of<u32>(bits), data_of<u8>(given), part_.tokens, keys, words});
    options_.mask.bit_mask = {bits, BitMask::Layout::kTensorRtLlm,
                              slice(options_.sequences.q_offsets, 0, 0, part_.count)};
  }

  void set_tree() {
    Tree& tree = options_.mask.tree;
    const Size first_row = ordinal_ * part_.max_q_len, words = last_size(batch_[kDraftMask]);
    tree.words = by_sequence(batch_[kDraftMask].view({part_.tokens, words}, first_row * words));
    tree.depths = batch_[kDraftDepths].view({part_.count, part_.max_q_len}, first_row);
    if (!part_.ragged) return;
    const Tensor packed = launcher_.scratch(DType::kInt32, {part_.tokens});
    launcher_.for_each(part_.tokens, PackedDepths{data_of<int>(packed), data_of<int>(tree.depths), rows_});
    tree.depths = packed;
  }

  void set_inputs() {
    const auto bias = [&](Size first_head, Size heads) {
      return batch_[kBias].view({heads, s_.head_size}, first_head * s_.head_size);
    };
    Inputs& inputs = options_.inputs;
    inputs.qkv_bias.q = bias(s_.first_own_head(), s_.own_heads());
    inputs.qkv_bias.k = bias(s_.heads + s_.first_own_kv_head(), s_.own_kv_heads());
    inputs.qkv_bias.v = bias(s_.heads + s_.kv_heads + s_.first_own_kv_head(), s_.own_kv_heads());
    inputs.logn = batch_[kLogn].view({batch_[kLogn].elements()});
  }

  void set_score() {
    Score& score = options_.score;
    score.scale = 1 / (s_.q_scaling * std::sqrt(s_.head_size));
    score.softcap = s_.softcap;
    if (s_.has_alibi()) {
      const Tensor given = batch_[kSlopes].view({s_.own_heads()}, s_.first_own_head());
      score.alibi.slopes = s_.type == Type::kFloat32 ? given : launcher_.scratch(DType::kFloat32, {s_.own_heads()});
      const ToFloat convert{data_of<float>(score.alibi.slopes), data_of<unsigned short>(given),
                            s_.type == Type::kBFloat16};
      if (s_.type != Type::kFloat32) launcher_.for_each(s_.own_heads(), convert);
    }
    if (const Buffer& table = batch_[kRelativeBias]) {
      s_.max_distance > 0 ? table.expect({s_.heads, kAny}) : table.expect({s_.heads, kAny, kAny});
      score.relative_bias = {slice(table.view(), 0, s_.first_own_head(), s_.own_heads()), s_.max_distance};
    }
  }

  void set_quantization() {
    Quantization& quantization = options_.quantization;
    if (s_.computes_in_fp8()) {
      if (part_.prefill) quantization.precision = Precision::kFp8;
      quantization.out_scale = batch_[kFp8Scale].view({1});
    }
    if (!s_.fp4_output) return;
    const Tensor fp8_scale = quantization.out_scale, fp4_scale = batch_[kFp4Scale].view({1});
    quantization.out_scale = fp8_scale ? launcher_.scratch(DType::kFloat32, {1}) : fp4_scale;
    if (fp8_scale) {
      launcher_.for_each(
          1, Product{data_of<float>(quantization.out_scale), data_of<float>(fp8_scale), data_of<float>(fp4_scale)});
    }
    const Size rows = round_up<Size>(part_.first_token + part_.tokens, kNvfp4TileTokens);
    const Size blocks = round_up<Size>(Size{s_.heads} * s_.head_size / kNvfp4Block, kNvfp4TileBlocks);
    quantization.out_block_scales = batch_.buffers.output(kOutputScales).view({rows, blocks});
    quantization.first_out_token = part_.first_token;
  }

  const Batch& batch_;
  const Part& part_;
  Launcher& launcher_;
  const Settings& s_ = batch_.settings;
  const Size ordinal_ = part_.first - part_.first_of_phase;
  Tensors tensors_{};
  KVCache cache_{};
  Options options_{};
  Rows rows_{};
};

}  // namespace

Tensors tokens_of(const Batch& batch) {
  const Settings& s = batch.settings;
  const Buffer &qkv = batch[kQkv], &out = batch.buffers.output(kOutput);
  const auto keys = [&](std::string_view own_input, Size first_head) {
    return heads_of(s.unfused ? batch[own_input] : qkv, s.unfused ? 0 : first_head, s.kv_heads, s.head_size);
  };
  return {.q = heads_of(qkv, 0, s.heads, s.head_size),
          .k = keys(kK, s.heads),
          .v = keys(kV, s.heads + s.kv_heads),
          .out = out.view({rows_of(qkv), s.heads, s.fp4_output ? s.head_size / 2 : s.head_size})};
}

void attend(const Batch& batch, const Part& part, const Tensors& tokens, Launcher launcher) {
  if (part.tokens > 0) Call(batch, part, tokens, launcher).attend();
}

bool fits(const Batch& batch, const Part& part, const Tensors& tokens, const Launcher& launcher) {
  Launcher dry = launcher.dry_run();
  return part.tokens == 0 || Call(batch, part, tokens, dry).fits();
}

}  // namespace foveal::trt::gpt
