// Where the kernels get a sequence's keys, or its values.
#pragma once

#include "cpu/kernels/inputs.h"
#include "rules/eight_bit.h"

namespace foveal::cpu::FOVEAL_ISA {

FOVEAL_INLINE bool may_have_padding(const Problem& p) { return p.features.mask != Element::kNone && p.mask.token == 0; }

FOVEAL_INLINE bool is_padding(const Problem& p, const Sequence& s, int kv_head, int key) {
  return may_have_padding(p) && rules::is_padding<Math>(p.features, p, s, kv_head, key);
}

// Most rows are used as they lie in Problem::k or v. The others are made each time that they are read, which costs
// little beside their products and needs no workspace: those that the call changes with no cache to store them in,
// keys whose positions shift, the new tokens of a ring, and the padding of E4M3 inputs, which counts as zeros.
class Source {
 public:
  // With a list, the methods take indices of `listed` for keys.
  Source(const Problem& p, const Sequence& s, Kv kv, const int* listed = nullptr)
      : p_(p), s_(s), half_(kv), listed_(listed) {}

  // Finds KV head 0 of some live keys.
  void locate(Range keys, const char** rows) const {
    const i64 token_stride = storage_of(p_, half_).token;
    for (int key = keys.begin; key < keys.end;) {
      const rules::Slot slot = rules::slot_of(p_.features, p_, s_, key_of(key), half_);
      const int run = listed_ ? 1 : min(rules::run_from(p_.features, p_, s_, key, slot), keys.end - key);
      const char* first = rules::stored_row(p_.features, p_, slot, 0, half_);
      for (int i = 0; i < run; ++i) *rows++ = first + i * token_stride;
      key += run;
    }
  }

  i64 offset_of(int head) const { return head * storage_of(p_, half_).head; }
  bool heads_are_inner() const { return storage_of(p_, half_).head < storage_of(p_, half_).token; }
  Element element() const { return p_.features.stored_element(); }
  i64 stride() const { return storage_of(p_, half_).channel; }
  bool is_contiguous() const { return stride() == rules::bytes_of(element()); }
  int channels() const { return channels_of(p_, half_); }
  int adjacent_bytes() const { return is_contiguous() ? int(stride()) * channels() : 0; }  // of a row

  // Whether these rows are used as they lie.
  bool in_place(Range keys) const {
    return !is_raw_ && !shifts_ && !pads_ && new_token((listed_ ? s_.keys.end : keys.end) - 1) < 0;
  }

  // `located` is what `locate` gave for the key. A row that has to be made is put in `room`.
  FOVEAL_INLINE Strided read(int key, int head, const char* located, Channels& room) const {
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
  int key_of(int key) const { return listed_ ? listed_[key] : key; }

  // Negative unless the key has yet to be appended.
  int new_token(int key) const { return appends_last(p_) ? s_.index_of(p_.features, key) - s_.first_new_index() : -1; }

  Strided make(int key, int head, Strided row, Channels& room) const {
    if (pads_) return is_padding(p_, s_, head, key) ? Strided::zeros(row.element) : row;
    const int position = rules::key_position(p_.features, p_, s_, key), token = s_.index_of(p_.features, key);
    if (is_raw_) return as_stored(p_, s_, half_, row, head, position, token, room);
    if (new_token(key) >= 0) row = new_row(p_, s_, half_, new_token(key), head, room);
    if (!shifts_) return row;
    Channels channels;
    Head k(p_, row, p_.dim, channels);
    k.rotate(s_, position, token);
    return k.rounded_into(room, p_.features.element);
  }

  const Problem& p_;
  const Sequence& s_;
  const Kv half_;
  const int* listed_;
  const bool is_raw_ = !p_.cache_lengths && changes_when_stored(p_, half_);
  const bool shifts_ = half_ == Kv::kKey && p_.features.shift && p_.features.rope != rules::RopeStyle::kNone;
  const bool pads_ = p_.features.input != Element::kNone && may_have_padding(p_);
};

}  // namespace foveal::cpu::FOVEAL_ISA
