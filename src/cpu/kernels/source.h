// Where the kernels get a sequence's keys, or its values.
#pragma once

#include "cpu/kernels/inputs.h"
#include "rules/sol.h"

namespace foveal::cpu::FOVEAL_ISA {

FOVEAL_INLINE bool may_have_padding(const Problem& p) { return p.features.mask != Element::kNone && p.mask.token == 0; }

FOVEAL_INLINE bool is_padding(const Problem& p, const Sequence& s, int kv_head, int key) {
  return may_have_padding(p) && rules::is_padding<Math>(p.features, p, s, kv_head, key);
}

// Most rows are used as they lie in Problem::k or v. The others are made each time that they are read, which costs
// little beside their products and needs no workspace: those that the call changes with no cache to store them in,
// keys whose positions shift, rows with block scales, the new tokens of a ring, and the padding of E4M3 inputs, which
// counts as zeros.
class Source {
 public:
  // With a list, the methods take indices of `listed` for keys.
  Source(const Problem& p, const Sequence& s, Kv kv, const int* listed = nullptr)
      : p_(p), s_(s), half_(kv), listed_(listed) {}

  // Finds KV head 0 of some live keys.
  void locate(Range keys, const char** rows) const {
    const i64 token_stride = storage_of(p_, half_).token;
    for_each_run(keys, [&](rules::Slot slot, int count) {
      const char* first = rules::stored_row(p_.features, p_, slot, 0, half_);
      for (int i = 0; i < count; ++i) *rows++ = first + i * token_stride;
    });
  }

  // Whether these rows need only their block scales. `read_scaled` then reads them faster than `read` does.
  bool are_only_scaled(Range keys) const { return has_blocks_ && are_stored_ready(keys); }

  [[gnu::noinline]] void read_scaled(Range keys, int head, float* to, int pitch) const {
    const i64 code_stride = storage_of(p_, half_).token,
              scale_stride = (half_ == Kv::kKey ? p_.k_blocks : p_.v_blocks).token;
    rules::visit_block_format(element(), [&, channels = channels()]<class Format>(Format) {
      for_each_run(keys, [&](rules::Slot slot, int count) {
        auto row = rules::BlockRow::of(p_, slot, head, half_);
        for (int i = 0; i < count; ++i, to += pitch, row.codes += code_stride, row.scales += scale_stride) {
          read_blocks<Format>(row, channels, to);
        }
      });
    });
  }

  i64 offset_of(int head) const { return head * storage_of(p_, half_).head; }
  bool heads_are_inner() const { return storage_of(p_, half_).head < storage_of(p_, half_).token; }
  Element element() const { return p_.features.stored_element(); }
  i64 stride() const { return storage_of(p_, half_).channel; }
  bool is_contiguous() const { return stride() == rules::bytes_of(element()); }
  int channels() const { return channels_of(p_, half_); }
  int adjacent_bytes() const {
    return is_contiguous() ? rules::CacheFormat::of(p_.features).row_bytes(channels()) : 0;
  }  // of a row

  // Whether these rows are used as they lie.
  bool in_place(Range keys) const { return !has_blocks_ && are_stored_ready(keys) && !is_pooled(keys.end - 1); }

  // `located` is what `locate` gave for the key. A row that has to be made is put in `room`.
  FOVEAL_INLINE Strided read(int key, int head, const char* located, Channels& room) const {
    if (is_pooled(key)) {
      const rules::View& means = half_ == Kv::kKey ? p_.sol.keys : p_.sol.values;
      return {element(), means.row(s_.index, listed_[key] - rules::kFirstPooledKey, head), means.channel};
    }
    const Strided row{element(), located + offset_of(head), stride()};
    return in_place({key, key + 1}) ? row : make(key_of(key), head, row, room);
  }

  void read_floats(int key, int head, Channels& to) const {
    const char* located = nullptr;
    Channels room;
    locate({key, key + 1}, &located);
    read(key, head, located, room).read(channels(), to.at);
  }

 private:
  // Pooled keys end a list. They have no slot, so `locate` gives them that of key 0.
  bool is_pooled(int key) const { return listed_ && rules::is_pooled(p_.features, listed_[key]); }
  int key_of(int key) const { return !listed_ ? key : is_pooled(key) ? 0 : listed_[key]; }

  bool are_stored_ready(Range keys) const {
    return !is_raw_ && !shifts_ && !pads_ && new_token((listed_ ? s_.keys.end : keys.end) - 1) < 0;
  }

  // Calls visit(first slot, count) for each run of keys that lie one token stride apart.
  template <class Visit>
  FOVEAL_INLINE void for_each_run(Range keys, Visit visit) const {
    for (int key = keys.begin; key < keys.end;) {
      const rules::Slot slot = rules::slot_of(p_.features, p_, s_, key_of(key), half_);
      const int run = listed_ ? 1 : min(rules::run_from(p_.features, p_, s_, key, slot), keys.end - key);
      visit(slot, run);
      key += run;
    }
  }

  // Negative unless the key has yet to be appended.
  int new_token(int key) const { return appends_last(p_) ? s_.index_of(p_.features, key) - s_.first_new_index() : -1; }

  Strided make(int key, int head, Strided row, Channels& room) const {
    if (pads_) return is_padding(p_, s_, head, key) ? Strided::zeros(row.element) : row;
    const int position = rules::key_position(p_.features, p_, s_, key), token = s_.index_of(p_.features, key);
    if (is_raw_) return as_stored(p_, s_, half_, row, head, position, token, room);
    if (new_token(key) >= 0) row = new_row(p_, s_, half_, new_token(key), head, room);
    if (has_blocks_) row = from_blocks(key, head, room);
    if (!shifts_) return row;
    Channels channels;
    Head k(p_, row, p_.dim, channels);
    k.rotate(s_, position, token);
    // Codes are rotated without their scale, and E5M2's may then pass the largest float16.
    return k.rounded_into(room, element() == Element::kE5M2 ? Element::kFloat32 : p_.features.element);
  }

  // For a new token, `room` holds what new_row left.
  Strided from_blocks(int key, int head, Channels& room) const {
    if (new_token(key) >= 0) {
      round_to_blocks(element(), p_.features.latent ? p_.dim : channels(), room.at);
    } else {
      const rules::Slot slot = rules::slot_of(p_.features, p_, s_, key, half_);
      read_blocks(element(), rules::BlockRow::of(p_, slot, head, half_), channels(), room.at);
    }
    return {Element::kFloat32, reinterpret_cast<const char*>(room.at), sizeof(float)};
  }

  const Problem& p_;
  const Sequence& s_;
  const Kv half_;
  const int* listed_;
  const bool has_blocks_ = has_blocks(p_);
  const bool is_raw_ = !p_.cache_lengths && changes_when_stored(p_, half_);
  const bool shifts_ = half_ == Kv::kKey && p_.features.shift && p_.features.rope != rules::RopeStyle::kNone;
  const bool pads_ = p_.features.input != Element::kNone && may_have_padding(p_);
};

}  // namespace foveal::cpu::FOVEAL_ISA
