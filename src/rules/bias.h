// ALiBi and T5's relative bias, with features.biased(). They are added to the logit, like a float mask.
//
// `Math` needs log2, and `load(element, address)` for the table.
#pragma once

#include "rules/inputs.h"

namespace foveal::rules {

// The bias of the i-th key of a range is first + slope * i.
struct LinearBias {
  float first, slope;

  FOVEAL_INLINE float at(int i) const { return first + slope * float(i); }
};

// The bias of one query of a sequence that has some. Any row or key may be asked about.
template <class Math>
class RowBias {
 public:
  FOVEAL_INLINE RowBias(const Features& f, const Problem& p, const Sequence& s, int head, int any_row)
      : f_(f), p_(p), s_(s), head_(head) {
    const int depth = max(depth_of(f, p, s, clamp(any_row, 0, s.q_len - 1)), 0);
    position_ = s.position_of(f, (p.top_left ? 0 : s.first_new_key()) + depth);
    if (f.alibi) slope_ = *reinterpret_cast<const float*>(p.bias.slopes.row(s.index, 0, head)) * p.bias.slope_factor;
    if (f.buckets) {
      far_behind_ = entry(0, p.bias.buckets - 1);
      far_ahead_ = entry(0, p.bias.bidirectional ? 2 * p.bias.buckets - 1 : 0);
    }
  }

  FOVEAL_INLINE float at(int any_key) const {
    const int position = key_position(f_, p_, s_, min(any_key, s_.keys.end - 1)), ahead = position - position_;
    const float alibi = f_.alibi ? slope_ * float(f_.symmetric ? min(ahead, -ahead) : ahead) : 0;
    if (f_.relative == Element::kNone) return alibi;
    if (f_.buckets) return alibi + entry(0, bucket_of(ahead));
    return alibi + entry(clamp(position_, 0, p_.bias.table_rows - 1), min(position, p_.bias.table_keys - 1));
  }

  // Most tiles lie far enough from the query that their bias is linear in the key, which costs one FMA a score.
  FOVEAL_INLINE bool is_always_linear() const {
    return f_.relative == Element::kNone && !f_.symmetric && !f_.tree && !f_.sink_tokens;
  }
  FOVEAL_INLINE bool is_linear(Range keys) const {
    if (f_.relative != Element::kNone && !f_.buckets) return false;
    if (f_.tree && keys.end > s_.first_new_key()) return false;
    if (f_.sink_tokens && keys.begin < s_.sink_end && s_.sink_end < keys.end) return false;
    const int first = s_.position_of(f_, keys.begin) - position_, last = first + keys.end - keys.begin - 1;
    const int near = f_.buckets ? p_.bias.max_distance : 0;
    return (!f_.buckets && !f_.symmetric) || last <= -near || first >= near;
  }

  FOVEAL_INLINE LinearBias linear_from(int first_key) const {
    const int ahead = s_.position_of(f_, first_key) - position_;
    const float slope = f_.symmetric && ahead >= 0 ? -slope_ : slope_;
    return {slope * float(ahead) + (!f_.buckets ? 0 : ahead > 0 ? far_ahead_ : far_behind_), slope};
  }

 private:
  // Distances such as 16, 32 and 64 start a bucket exactly. The margin keeps a rounded logarithm from missing that.
  static constexpr float kMargin = 0x1p-14F;

  FOVEAL_INLINE int bucket_of(int ahead) const {
    const BiasRules& rules = p_.bias;
    const int distance = rules.bidirectional ? max(ahead, -ahead) : max(-ahead, 0), exact = rules.buckets / 2;
    const float log2_ratio = Math::log2(float(max(distance, exact)) / float(exact));
    const int coarse = min(exact + int(log2_ratio * rules.buckets_per_octave + kMargin), rules.buckets - 1);
    return (rules.bidirectional && ahead > 0 ? rules.buckets : 0) + (distance < exact ? distance : coarse);
  }

  FOVEAL_INLINE float entry(int row, int column) const {
    return Math::load(f_.relative, p_.bias.table.row(0, row, head_) + column * p_.bias.table.channel);
  }

  Features f_;
  const Problem& p_;
  const Sequence& s_;
  int head_, position_ = 0;
  float slope_ = 0;
  float far_behind_ = 0, far_ahead_ = 0;  // the buckets of the keys that are max_distance away, or more
};

}  // namespace foveal::rules
